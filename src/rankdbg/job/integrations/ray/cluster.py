"""Takes the agent to a Ray cluster that is already up, as one more of this job's `py_modules`.

Nothing of the driver's environment reaches such a cluster's workers. `node/relay/ray_package.py` says what
the package holds, and `node/ray/loader.py` is what runs there.
"""

from __future__ import annotations

import base64
import contextlib
import copy
import json
import os
import re
import socket
import sys
from functools import lru_cache, partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, Callable, Iterator

from rankdbg.common.domain import ray_packages
from rankdbg.common.domain.ray_packages import Originals, RuntimeEnv
from rankdbg.common.protocol.framing import encode
from rankdbg.common.protocol.messages import JOB_VARIABLE, RAY_NODE_VARIABLE, RAY_PACKAGE_VARIABLE, job_in
from rankdbg.common.system import signal_errors
from rankdbg.common.system.faults import guard
from rankdbg.errors import RankdbgError
from rankdbg.job.agent.host import Host
from rankdbg.job.agent.relay_connector import RelayConnector
from rankdbg.job.runtime.frames import real_path
from rankdbg.job.runtime.imports import when_imported
from rankdbg.job.runtime.notes import notes
from rankdbg.job.runtime.patching import Function, wrap

if TYPE_CHECKING:
    from rankdbg.common.protocol.relay import RayCall, RayPackage, RaySubmission

_FEATURE = "Following a job onto a Ray cluster"
_ANSWER_SECONDS = 60
_PIN_SECONDS = 600  # as for Ray's own uploads: by then the job holds the package, or has never started
_JOBS = "/api/jobs/"
_IN_A_CONTAINER = "Ray can add no code to the container of `image_uri` or `container`."
_IGNORES_PYTHONPATH = re.compile(r"\S*python[\d.]*(?: +-\w+)*? +(-[bBdOqsuv]*[EIS]\w*)")

Upload = Callable[[str, bytes], None]


def install(host: Host) -> None:
    cluster = Cluster()
    for module, owner, name, wrapper in (
        ("ray._private.runtime_env.working_dir", "", "get_uri_for_directory", cluster.on_packing),
        ("ray._private.runtime_env.py_modules", "", "get_uri_for_directory", cluster.on_packing),
        ("ray._private.runtime_env.py_modules", "", "get_uri_for_file", cluster.on_packing),
        ("ray.job_config", "JobConfig", "_serialize", cluster.on_driver),
        ("ray.util.client.dataclient", "DataClient", "Init", cluster.on_client),
        ("ray.dashboard.modules.dashboard_sdk", "SubmissionClient", "_do_request", cluster.on_request),
        ("ray.actor", "", "get_runtime_env_info", cluster.on_actor),
        ("ray.remote_function", "RemoteFunction", "_remote", cluster.on_task),
    ):
        when_imported(module, _FEATURE, partial(_wrap, owner, name, wrapper))
    if RAY_NODE_VARIABLE in os.environ:
        host.on_role(_FEATURE, _say_why_if_this_node_is_cut_off)


def _wrap(owner: str, name: str, wrapper: Function, module: ModuleType) -> None:
    wrap(getattr(module, owner) if owner else module, name, wrapper)


class Cluster:
    def __init__(self) -> None:
        self._originals = Originals(os.environ)
        folder = os.environ.get(RAY_PACKAGE_VARIABLE)
        self._uri = ray_packages.uri_of(folder) if folder else ""  # of our package in this process's job

    def on_packing(self, original: Function, path: str, *args: Any, **kwargs: Any) -> Any:
        uri = original(path, *args, **kwargs)
        with guard(_FEATURE):
            self._originals.add(uri, real_path(os.path.abspath(path)))
        return uri

    def on_driver(self, original: Function, config: Any) -> Any:
        """`ray.init` has uploaded the user's packages, and is about to begin the job."""
        ray = sys.modules["ray"]
        with _or_without_us():
            worker = ray._private.worker.global_worker
            if worker.mode == ray.SCRIPT_MODE and not worker.connected and not config._client_job:
                self._uri, runtime_env = "", self._originals.passed_on(config.runtime_env)
                if not worker.node.head:  # a cluster that `ray.init` starts has our environment
                    self._uri = _send_our_package(runtime_env, _upload_to_the_store)
                    runtime_env = ray_packages.with_ours(runtime_env, self._uri)
                return original(_with_runtime_env(config, runtime_env))
        return original(config)

    def on_client(self, original: Function, client: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        """For `ray://`, where a process on the head node begins the job for us."""
        with _or_without_us():
            pickle, worker = sys.modules["pickle"], client.client_worker
            config = pickle.loads(request.job_config) if request.job_config else _new_job_config()
            runtime_env = self._for_a_new_job(config.runtime_env, partial(_upload_as_a_client, worker))
            request.job_config = pickle.dumps(_with_runtime_env(config, runtime_env))
            if "runtime_env" in (options := json.loads(request.ray_init_kwargs or "{}")):  # this one wins
                request.ray_init_kwargs = json.dumps({**options, "runtime_env": runtime_env})
        return original(client, request, *args, **kwargs)

    def on_request(self, original: Function, client: Any, *args: Any, **kwargs: Any) -> Any:
        """For `ray job submit` and `JobSubmissionClient`, which speak to the dashboard."""
        if args != ("POST", _JOBS):
            return original(client, *args, **kwargs)
        with _or_without_us():
            job = kwargs["json_data"]
            _check_pythons_flags("command", job["entrypoint"])
            upload = partial(_upload_to_the_dashboard, client)
            runtime_env = self._for_a_new_job(job.get("runtime_env") or {}, upload)
            runtime_env = ray_packages.with_variable(runtime_env, ray_packages.SUPERVISOR_VARIABLE, "1")
            kwargs["json_data"] = {**job, "runtime_env": runtime_env}
        response = original(client, *args, **kwargs)
        with guard(_FEATURE), signal_errors.suppress(RankdbgError):
            if response.ok:
                _call_the_relay(_submission(client, response.json()["submission_id"]))
        return response

    def on_actor(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        return self._kept_in(original(*args, **kwargs))

    def on_task(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        """Not where the options are read, since a decorator's are read before `ray.init`."""
        if info := kwargs.get("serialized_runtime_env_info"):
            kwargs["serialized_runtime_env_info"] = self._kept_in(info)
        return original(*args, **kwargs)

    def _for_a_new_job(self, runtime_env: RuntimeEnv, upload: Upload) -> RuntimeEnv:
        uri = _send_our_package(runtime_env, upload)
        return ray_packages.with_ours(self._originals.passed_on(runtime_env), uri)

    def _kept_in(self, serialized_info: Any) -> Any:
        """The `py_modules` of an actor or a task replace those of its job, and so ours."""
        with guard(_FEATURE):
            if self._uri and isinstance(serialized_info, str):
                return _with_ours_kept(serialized_info, self._uri)
        return serialized_info


@lru_cache(maxsize=64)
def _with_ours_kept(serialized_info: str, uri: str) -> str:
    info = json.loads(serialized_info)
    runtime_env = json.loads(info.get("serializedRuntimeEnv", "{}"))
    if ray_packages.uses_a_container(runtime_env):
        notes.say_once(f"Some of Ray's workers run without the debugger. {_IN_A_CONTAINER}")
        runtime_env["py_modules"] = None  # or our PYTHONPATH would replace the image's
    elif "py_modules" in runtime_env:
        runtime_env = ray_packages.with_ours(runtime_env, uri)
        info.setdefault("uris", {})["pyModulesUris"] = runtime_env["py_modules"]
    else:
        return serialized_info
    return json.dumps({**info, "serializedRuntimeEnv": json.dumps(runtime_env, sort_keys=True)})


@contextlib.contextmanager
def _or_without_us() -> Iterator[None]:
    with guard(_FEATURE):
        try:
            yield
        except RankdbgError as error:
            notes.say_once(f"This job runs without the debugger on the Ray cluster. {error}")


def _new_job_config() -> Any:
    return sys.modules["ray.job_config"].JobConfig()


def _with_runtime_env(config: Any, runtime_env: RuntimeEnv) -> Any:
    """A copy, since the user may hold the original."""
    changed = copy.copy(config)
    changed.set_runtime_env(runtime_env, validate=True)
    return changed


def _send_our_package(runtime_env: RuntimeEnv, upload: Upload) -> str:
    if ray_packages.uses_a_container(runtime_env):
        raise RankdbgError(_IN_A_CONTAINER)
    _check_pythons_flags("`py_executable`", runtime_env.get("py_executable") or "")
    package: RayPackage = _call_the_relay({"type": "ray-package", "job": os.environ.get(JOB_VARIABLE, "")})
    if "data" not in package:
        raise RankdbgError(package.get("refusal", "The session has ended."))
    uri = f"{ray_packages.OUR_PREFIX}{os.urandom(8).hex()}.zip"
    try:
        upload(uri, base64.b64decode(package["data"]))
    except Exception as error:  # whatever Ray, gRPC or `requests` raise
        signal_errors.pass_on(error)
        raise RankdbgError(f"The cluster does not take our package: {str(error)[:200]}") from None
    return uri


def _check_pythons_flags(what: str, command: str) -> None:
    if flag := _IGNORES_PYTHONPATH.match(command):
        raise RankdbgError(f"Its {what} gives Python the flag {flag[1]}.", "Leave the flag out.")


def _upload_to_the_store(uri: str, data: bytes) -> None:
    store = sys.modules["ray.experimental.internal_kv"]
    store._pin_runtime_env_uri(uri, expiration_s=_PIN_SECONDS)
    store._internal_kv_put(uri, data)


def _upload_as_a_client(worker: Any, uri: str, data: bytes) -> None:
    worker.pin_runtime_env_uri(uri, _PIN_SECONDS)
    worker.internal_kv_put(uri.encode(), data, True, None)


def _upload_to_the_dashboard(client: Any, uri: str, data: bytes) -> None:
    endpoint = f"/api/packages/{uri.replace('://', '/')}"
    client._do_request("GET", endpoint, timeout=_ANSWER_SECONDS)  # pins it
    client._do_request("PUT", endpoint, data=data, timeout=_ANSWER_SECONDS).raise_for_status()


def _submission(client: Any, job_id: str) -> RaySubmission:
    """With the client's credentials, in the form in which `requests` would send them."""
    requests = sys.modules["requests"]
    url = client._address + _JOBS + requests.utils.quote(job_id, safe="")
    with requests.Session() as session:
        wanted = requests.Request("GET", url, headers=client._headers, cookies=client._cookies)
        headers = dict(session.prepare_request(wanted).headers, **{"Accept-Encoding": "identity"})
        trusted = session.merge_environment_settings(url, {}, None, client._verify, None)["verify"]
    certificates = requests.certs.where() if trusted is True else trusted
    return {
        "type": "ray-job",
        "id": job_id,
        "url": requests.utils.urldefragauth(url),
        "headers": headers,
        "certificates": os.path.abspath(certificates) if certificates else None,
    }


def _call_the_relay(call: RayCall) -> Any:
    connection = RelayConnector(os.environ).connect()
    if connection is None:
        return {}
    try:
        with connection, connection.makefile("rb") as answer:
            connection.settimeout(_ANSWER_SECONDS)
            connection.sendall(encode(call), socket.MSG_NOSIGNAL)
            return json.loads(answer.readline() or "{}")
    except OSError as error:
        signal_errors.pass_on(error)
        raise RankdbgError("The session does not answer.") from None


def _say_why_if_this_node_is_cut_off() -> None:
    """Its relay has left the cause in a file, and one process takes that."""
    path = os.path.join(job_in(os.environ)[1], ray_packages.UNREACHABLE)
    with signal_errors.suppress(FileNotFoundError), open(path) as file:
        os.unlink(path)
        cause = json.load(file)
        worker = getattr(sys.modules.get("ray._private.worker"), "global_worker", None)
        if worker is None or not worker.connected:
            notes.say_once(cause)  # to a submitted job's log
        else:  # a worker's first output would go to the drivers of all jobs
            publish = sys.modules["ray._private.utils"].publish_error_to_driver
            publish("rankdbg", f"rankdbg: {cause}", worker.gcs_client, worker.current_job_id)
