// Stands in for Microsoft's Python Debugger: it adds the same fields, and starts the adapter the same way.
// It also lets a test give orders, and shows it every DAP message.
const net = require("net");
const readline = require("readline");
const vscode = require("vscode");

const python = process.env.TEST_PYTHON;

function completed(folder, entry) {
  const workspaceFolder = folder.uri.fsPath;
  const always = { justMyCode: true, showReturnValue: true, clientOS: "unix", workspaceFolder };
  if (entry.request === "attach") {
    return { ...always, debugOptions: ["RedirectOutput", "ShowReturnValue"], ...entry };
  }
  return {
    ...always,
    python,
    debugAdapterPython: python,
    debugLauncherPython: python,
    cwd: workspaceFolder,
    envFile: `${workspaceFolder}/.env`,
    console: "integratedTerminal",
    internalConsoleOptions: "neverOpen",
    stopOnEntry: false,
    debugOptions: ["ShowReturnValue"],
    ...entry,
    env: { PYTHONUNBUFFERED: "1", PYTHONIOENCODING: "UTF-8", ...entry.env },
  };
}

function adapterFor({ configuration: { connect, debugAdapterPath } }) {
  return connect
    ? new vscode.DebugAdapterServer(connect.port, connect.host)
    : new vscode.DebugAdapterExecutable(python, debugAdapterPath ? [debugAdapterPath] : ["-m", "debugpy.adapter"]);
}

const orders = {
  command: (...words) => vscode.commands.executeCommand(...words),
  start: (name) => vscode.debug.startDebugging(vscode.workspace.workspaceFolders[0], name),
  breakAt(file, line) {
    const place = new vscode.Location(vscode.Uri.file(file), new vscode.Position(line - 1, 0));
    vscode.debug.addBreakpoints([new vscode.SourceBreakpoint(place)]);
  },
};

exports.activate = () => {
  const test = net.connect(process.env.TEST_SOCKET);
  const tell = (message) => test.write(JSON.stringify(message) + "\n");
  const { debug } = vscode;
  debug.registerDebugConfigurationProvider("debugpy", {
    resolveDebugConfigurationWithSubstitutedVariables: completed,
  });
  debug.registerDebugAdapterDescriptorFactory("debugpy", { createDebugAdapterDescriptor: adapterFor });
  debug.registerDebugAdapterTrackerFactory("debugpy", {
    createDebugAdapterTracker: () => ({ onDidSendMessage: tell }),
  });
  readline.createInterface({ input: test }).on("line", (line) => {
    const [name, ...words] = JSON.parse(line);
    orders[name](...words);
  });
};
