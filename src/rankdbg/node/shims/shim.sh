# Runs main.py in front of the command that this shim is named for, or else the command alone.
if [ -x "$RANKDBG_PYTHON" ]; then
    exec "$RANKDBG_PYTHON" -I -S -c 'import sys; sys.path.append(sys.argv[1])
from rankdbg.node.shims.main import main; main(*sys.argv[2:])' "${0%/rankdbg/node/shims/*}" "${0##*/}" "$@"
fi
IFS=:
for _rankdbg_folder in $PATH; do
    case $_rankdbg_folder in */rankdbg/node/shims/*) continue ;; esac
    _rankdbg_real=${_rankdbg_folder:-.}/${0##*/}
    [ -f "$_rankdbg_real" ] && [ -x "$_rankdbg_real" ] && exec "$_rankdbg_real" "$@"
done
echo "${0##*/}: command not found" >&2
exit 127
