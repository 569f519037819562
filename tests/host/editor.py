"""ComfyUI's editor in a browser page, driven as a user drives it wherever that is what is under test."""

import json
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect

from .server import wait_for

expect.set_options(timeout=30_000)

# Where .ci/test.py installs it.
NEWER_FRONT_END = Path(sys.prefix) / "frontend-1.62.3" / "comfyui_frontend_package" / "static"


def launch(playwright):
    """The system's Chromium, or else Playwright's own. None if there is neither."""
    names = ("chromium", "chromium-browser", "google-chrome", playwright.chromium.executable_path)
    path = next(filter(None, map(shutil.which, names)), None)
    return path and playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


class Editor:
    def __init__(self, browser, server, vue=False):
        self.server = server
        self.vue = vue
        settings = {"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False, "Comfy.ColorPalette": "dark"}
        server.request("/settings", settings | {"Comfy.VueNodes.Enabled": vue, "LiteGraph.Canvas.MaximumFps": 10})
        self.context = browser.new_context(
            viewport={"width": 1600, "height": 1000},
            permissions=["clipboard-read", "clipboard-write"],
            reduced_motion="reduce",
        )
        self.page = self.context.new_page()
        self.page.set_default_timeout(60_000)
        self.sidebar = self.page.locator(".int8-sidebar")
        self.errors = []
        self.page.on("pageerror", lambda error: self.errors.append(error.stack))
        self.page.on("console", self._log)
        self.open()

    def _log(self, message):
        # ComfyUI catches what an extension throws, and logs it. A refused prompt only passes through our code.
        ours = "int8-attention/" in message.text + message.location["url"]
        if message.type in ("error", "warning") and ours and not message.text.startswith("PromptExecutionError"):
            self.errors.append(message.text)

    def open(self):
        self.page.goto(self.server.url)
        self.page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow && app.api.clientId")
        self.page.wait_for_function("!app.extensionManager.spinner")

    def load(self, workflow, name="test"):
        load = "async ([workflow, name]) => void (await app.loadGraphData(workflow, true, true, name))"
        self.page.evaluate(load, [workflow, name])

    def switch_to(self, name):
        self.page.locator(".workflow-tab", has_text=name).click()
        self.page.wait_for_function("name => app.extensionManager.workflow.activeWorkflow.filename === name", arg=name)

    def close_and_open(self, name):
        """Closes the shown tab without saving, and opens the saved workflow from the side bar."""
        self.page.evaluate("void app.extensionManager.command.execute('Workspace.CloseWorkflow')")
        self.page.get_by_role("button", name="Close anyway").click()
        expect(self.page.locator(".workflow-tab", has_text=name)).to_have_count(0)
        self.command("Workspace.ToggleSidebarTab.workflows")
        self.page.get_by_text(name).click()
        self.page.wait_for_function("name => app.extensionManager.workflow.activeWorkflow.filename === name", arg=name)
        self.command("Workspace.ToggleSidebarTab.workflows")

    def command(self, name):
        self.page.evaluate("async (name) => void (await app.extensionManager.command.execute(name))", name)

    def remember(self):
        """Makes an undo step of what `add` and `set` changed, as the end of a click does."""
        self.page.evaluate("app.extensionManager.workflow.activeWorkflow.changeTracker.captureCanvasState()")

    def clear(self, name="test"):
        self.load({"version": 0.4, "nodes": [], "links": [], "last_node_id": 0, "last_link_id": 0}, name)
        self.page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
        # Makes the graph's coordinates the page's.
        self.page.evaluate("app.canvas.ds.scale = 1; app.canvas.ds.offset = [0, 0]; app.canvas.setDirty(true, true)")

    def add(self, node_type, x, y, **inputs):
        """The new node's id. An input is a widget's value, or a link as (node, output)."""
        node = self.page.evaluate(
            """([type, x, y]) => {
                const node = LiteGraph.createNode(type);
                node.pos = [x, y];
                app.graph.add(node);
                return node.id;
            }""",
            [node_type, x, y],
        )
        self.set(node, **inputs)
        return node

    def set(self, node, **inputs):
        self.page.evaluate(
            """([id, inputs]) => {
                const node = app.graph.getNodeById(id);
                for (const [name, value] of Object.entries(inputs)) {
                    if (name === "bypassed") node.mode = value ? 4 : 0;
                    else if (!Array.isArray(value)) node.widgets.find((widget) => widget.name === name).value = value;
                    else if (!app.graph.getNodeById(value[0]).connect(value[1], node, name)) throw new Error(name);
                }
            }""",
            [node, inputs],
        )

    def add_by_search(self, words, x, y):
        self.page.mouse.move(x, y)
        self.command("Workspace.SearchBox.Toggle")  # a busy machine can make two clicks of a double click
        self.page.get_by_role("dialog").get_by_role("combobox").first.fill(words)
        expect(self.page.get_by_role("option").first).to_contain_text(words)
        before = self.page.evaluate("app.graph.nodes.length")
        self.page.keyboard.press("Enter")
        self.page.wait_for_function(f"app.graph.nodes.length > {before}")
        expect(self.page.get_by_role("dialog")).to_have_count(0)
        self.wait_until_drawn()
        self.page.mouse.click(x, y)  # sets down the node that follows the pointer
        assert self.page.evaluate("app.canvas.state.ghostNodeId") is None, "the node still follows the pointer"
        return self.page.evaluate("app.graph.nodes.at(-1).id")

    def wait_until_drawn(self):
        """Before the canvas has drawn a node, its panel lies across the page, and the pointer cannot find it."""
        frame = self.page.evaluate("app.canvas.setDirty(true, true), app.canvas.frame")
        self.page.wait_for_function("frame => app.canvas.frame > frame + 1", arg=frame)

    def drag_corner(self, node, right, down):
        if self.vue:
            box = self.page.locator(f".lg-node[data-node-id='{node}']").bounding_box().values()
        else:
            box = self.page.evaluate("id => ((n) => [...n.pos, ...n.size])(app.graph.getNodeById(id))", node)
        left, top, width, height = box
        x, y = left + width - 4, top + height - 4
        self.page.mouse.move(x, y)
        self.page.mouse.down()
        self.page.mouse.move(x + right, y + down, steps=4)
        self.page.mouse.up()

    def save(self, name):
        """The file that "Save As" writes."""
        self.page.evaluate("void app.extensionManager.command.execute('Comfy.SaveWorkflowAs')")
        field = self.page.get_by_role("dialog").get_by_role("textbox")
        field.fill(name)
        with self.page.expect_response(lambda response: name in response.url and response.request.method == "POST"):
            field.press("Enter")
        return json.loads((self.server.base / "user" / "default" / "workflows" / f"{name}.json").read_text("utf-8"))

    def start(self):
        self.page.evaluate(
            """() => {
                window.outcome = null;
                for (const name of ["execution_success", "execution_error", "execution_interrupted"])
                    app.api.addEventListener(name, (event) => (window.outcome = [name, event.detail]), { once: true });
            }"""
        )
        self.command("Comfy.QueuePrompt")

    def finish(self):
        return self.page.wait_for_function("window.outcome", polling=100).json_value()

    def run(self):
        self.start()
        name, detail = self.finish()
        assert name == "execution_success", detail

    def panel(self, name):
        return self.page.locator(f".int8-panel[data-panel={name}]:visible")

    @contextmanager
    def sidebar_open(self):
        button = self.page.get_by_role("button", name="INT8 Attention", exact=True)
        button.click()
        try:
            yield self.sidebar
        finally:
            button.click()

    def copied(self, panel, label):
        self.page.evaluate("navigator.clipboard.writeText('')")
        panel.get_by_role("button", name=label).click()
        return wait_for(lambda: self.page.evaluate("navigator.clipboard.readText()"), "the clipboard")

    def export(self):
        """The workflow as it is saved, and the API prompt."""
        both = json.loads(self.page.evaluate("app.graphToPrompt().then(JSON.stringify)"))
        return both["workflow"], both["output"]
