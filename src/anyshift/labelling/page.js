// Names of classes and files only ever become text nodes.
const $ = (id) => document.getElementById(id);
const KEYS = "1234567890abcdefghijklmopqrtvwxy"; // without n, s, u and z
const EXAMPLES = 3;
const MOST_ZOOM = 16;

let state = { classes: [], rows: [], goal: 0 };
let history = []; // the answered rows, the latest last
let saving = Promise.resolve(); // answers reach the file in the order given
let unsaved = 0;
let loading = false;
let shown = null; // the row whose picture is on the stage
let view = { scale: 1, x: 0, y: 0 };
const preloaded = new Map();

const isOpen = (row) => !row.label && !row.skipped;
const labelled = () => state.rows.filter((row) => row.label).length;
const pictureOf = (row) => `picture/${row.id}`;

// Each class's key. A class that is named like a key, such as 7, has that one.
function keys() {
  const names = state.classes.map(({ name }) => name.toLowerCase());
  const free = [...KEYS].filter((key) => !names.includes(key));
  const isOwn = (name, index) => [...KEYS].includes(name) && names.indexOf(name) === index;
  return names.map((name, index) => (isOwn(name, index) ? name : free.shift()));
}

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function complain(text) {
  Object.assign($("problem"), { textContent: text, hidden: !text });
}

async function post(path, value) {
  const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(value) };
  const response = await fetch(path, request).catch(() => {
    throw new Error("The server has stopped. Run the same command again to go on.");
  });
  const content = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(content.detail ?? response.statusText);
  return content;
}

// Talking to the server

async function load(extend = false) {
  if (loading) return;
  loading = true;
  try {
    await saving;
    const fresh = await post("state", { extend });
    // An answer that was given meanwhile is newer than the server's copy of its row.
    const ours = new Map(state.rows.map((row) => [row.id, row]));
    const rows = fresh.rows.map((row) => ours.get(row.id) ?? row);
    if (!ours.size) history = rows.filter((row) => !isOpen(row));
    const added = state.classes.filter(({ name }) => !fresh.classes.some((other) => other.name === name));
    state = { ...fresh, rows, classes: [...fresh.classes, ...added] };
    if (!ours.size) $("status").textContent = `Answers are saved in ${state.file}`;
  } catch (error) {
    complain(error.message);
    return;
  } finally {
    loading = false;
  }
  render();
}

function save(row, label, skipped, message) {
  const before = { label: row.label, skipped: row.skipped };
  Object.assign(row, { label, skipped });
  unsaved += 1;
  saving = saving.then(async () => {
    try {
      await post("answer", { id: row.id, label, skipped });
      const saved = { label };
      if (row.label === label) row.label = saved.label;
      if (saved.label && !state.classes.some(({ name }) => name === saved.label)) {
        state.classes.push({ name: saved.label, examples: 0 });
      }
      $("status").textContent = message(saved.label);
      complain("");
    } catch (error) {
      Object.assign(row, before);
      history = history.filter((other) => other !== row).concat(isOpen(row) ? [] : [row]);
      complain(`That answer was not saved. ${error.message}`);
    }
    unsaved -= 1;
    render();
  });
  render();
}

// What the keys and buttons do

function answer(label) {
  // Nobody can have judged a picture that is not on the screen yet.
  if (!shown || !$("picture").complete) return;
  history.push(shown);
  save(shown, label, !label, (name) => (name ? `Saved as ${name}` : "Skipped"));
}

function undo() {
  const row = history.pop();
  if (row) save(row, "", false, () => "Undone");
}

function askForName() {
  if (!shown) return;
  $("known").replaceChildren(...state.classes.map(({ name }) => element("option", { value: name })));
  $("typed").value = "";
  $("naming").showModal();
}

function zoom(scale, x = 0, y = 0) {
  scale = Math.min(Math.max(scale, 1), MOST_ZOOM);
  const growth = scale / view.scale; // the point at x and y from the centre stays where it is
  view = { scale, x: x + (view.x - x) * growth, y: y + (view.y - y) * growth };
  pan(0, 0);
}

function pan(dx, dy) {
  const within = (offset, side) => Math.sign(offset) * Math.min(Math.abs(offset), (side * (view.scale - 1)) / 2);
  view.x = within(view.x + dx, $("stage").clientWidth);
  view.y = within(view.y + dy, $("stage").clientHeight);
  $("picture").style.transform = `translate(${view.x}px, ${view.y}px) scale(${view.scale})`;
  $("stage").classList.toggle("zoomed", view.scale > 1);
  $("scale").textContent = view.scale > 1 ? `${view.scale.toFixed(1)}×` : "Zoom";
}

const toggleZoom = (...point) => zoom(view.scale > 1 ? 1 : 3, ...point);

// Drawing

function renderClasses() {
  const shortcuts = keys();
  state.classes.forEach(({ name, examples }, index) => {
    let button = $("classes").children[index];
    if (button?.value !== name || button.querySelector("kbd")?.textContent !== shortcuts[index]) {
      const title = element("span", { className: "title" }, element("bdi", {}, name), element("small"));
      const key = shortcuts[index] ? [element("kbd", {}, shortcuts[index])] : [];
      const made = element("button", { value: name, onclick: () => answer(name) }, ...key, title, element("span", { className: "examples" }));
      button ? button.replaceWith(made) : $("classes").append(made);
      button = made;
    }
    const own = state.rows.filter((row) => row.label === name);
    const fromSource = Array.from({ length: examples }, (_, number) => `example/${number}?name=${encodeURIComponent(name)}`);
    const sources = [...fromSource, ...own.map(pictureOf)].slice(0, EXAMPLES);
    if (button.dataset.sources !== sources.join()) {
      button.dataset.sources = sources.join();
      button.lastChild.replaceChildren(...sources.map((src) => element("img", { src, alt: "", loading: "lazy" })));
    }
    button.querySelector("small").textContent = `${own.length} labelled`;
    button.disabled = !shown;
  });
}

function renderEnd(waiting) {
  const count = labelled();
  $("verdict").textContent = waiting ? "Choosing the next pictures…" : `${count} ${count === 1 ? "picture is" : "pictures are"} labelled`;
  $("advice").textContent = `${state.exhausted ? "No other picture is left. " : ""}Stop the command with Ctrl+C, and then run:`;
  $("next").textContent = state.next;
  $("advice").hidden = $("next").hidden = waiting;
  $("extend").hidden = waiting || state.exhausted;
}

function render() {
  const open = state.rows.filter(isOpen);
  const wanted = !state.exhausted && labelled() + open.length < state.goal;
  if (shown !== (open[0] ?? null)) {
    shown = open[0] ?? null;
    if (shown) $("picture").src = pictureOf(shown);
    $("picture").classList.toggle("loading", !$("picture").complete);
    zoom(1);
  }
  for (const row of open.slice(1, 4)) {
    if (!preloaded.has(row.id)) preloaded.set(row.id, element("img", { src: pictureOf(row) }));
    if (preloaded.size > 8) preloaded.delete(preloaded.keys().next().value);
  }
  const goal = state.exhausted ? labelled() + open.length : Math.max(state.goal, labelled() + open.length);
  Object.assign($("bar"), { value: labelled(), max: goal || 1 });
  $("count").textContent = `${labelled()} of ${goal} labelled`;
  $("name").textContent = shown?.name ?? "";
  $("stage").hidden = $("new").disabled = $("skip").disabled = $("zoom").disabled = !shown;
  $("done").hidden = Boolean(shown);
  $("undo").disabled = !history.length;
  renderClasses();
  renderEnd(wanted);
  if (wanted && open.length <= 3 && $("problem").hidden) load();
}

// Input

const COMMANDS = {
  n: askForName,
  s: () => answer(""),
  u: undo,
  backspace: undo,
  z: () => toggleZoom(),
  "+": () => zoom(view.scale * 1.5),
  "=": () => zoom(view.scale * 1.5),
  "-": () => zoom(view.scale / 1.5),
  arrowleft: () => pan(80, 0),
  arrowright: () => pan(-80, 0),
  arrowup: () => pan(0, 80),
  arrowdown: () => pan(0, -80),
};

document.onkeydown = (event) => {
  if ($("naming").open || event.altKey) return;
  let key = event.key.toLowerCase();
  if (event.ctrlKey || event.metaKey) key = key === "z" ? "u" : "";
  const button = key.length === 1 && $("classes").children[keys().indexOf(key)];
  const extending = key === "enter" && !shown && !$("extend").hidden && document.activeElement.tagName !== "BUTTON";
  if (!(button || extending || Object.hasOwn(COMMANDS, key))) return;
  event.preventDefault();
  if (event.repeat && !/^(arrow|[-+=])/.test(key)) return; // a held key must not label a whole round
  if (button) {
    button.classList.add("pressed");
    setTimeout(() => button.classList.remove("pressed"), 150);
    answer(button.value);
  } else if (extending) load(true);
  else COMMANDS[key]();
};

function fromCentre({ clientX, clientY }) {
  const { x, y, width, height } = $("stage").getBoundingClientRect();
  return [clientX - x - width / 2, clientY - y - height / 2];
}

let drag = null;
$("stage").onpointerdown = (event) => {
  $("stage").setPointerCapture(event.pointerId);
  drag = { x: event.clientX, y: event.clientY, distance: 0 };
};
$("stage").onpointermove = ({ clientX: x, clientY: y }) => {
  if (!drag) return;
  pan(x - drag.x, y - drag.y);
  drag = { x, y, distance: drag.distance + Math.hypot(x - drag.x, y - drag.y) };
};
$("stage").onpointerup = (event) => {
  if (drag?.distance < 6) toggleZoom(...fromCentre(event));
  drag = null;
};
$("stage").onwheel = (event) => {
  event.preventDefault();
  zoom(view.scale * Math.exp(-event.deltaY / 400), ...fromCentre(event));
};
$("picture").onload = () => $("picture").classList.remove("loading");
$("picture").onerror = () => complain("The picture did not load. If the command has stopped, run it again.");
$("naming").onsubmit = () => $("typed").value.trim() && answer($("typed").value.trim());
$("cancel").onclick = () => $("naming").close();
$("new").onclick = askForName;
$("skip").onclick = COMMANDS.s;
$("undo").onclick = undo;
$("zoom").onclick = COMMANDS.z;
$("extend").onclick = () => load(true);
window.onbeforeunload = (event) => {
  if (unsaved) event.preventDefault();
};
load();
