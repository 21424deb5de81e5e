// The three views, and what the keys and buttons do in each.
import { Answers, isOpen } from "./answers.js";
import { $, counted, element, fill } from "./dom.js";
import { Viewer, preload } from "./viewer.js";

// Nobody can judge a picture in fewer ms, so a sooner answer was meant for the one before.
const SOONEST = { key: 120, tap: 400 };
const EXAMPLES = 3;
const MANY_CLASSES = 8; // more than these are listed compactly
const READ_AHEAD = 3; // pictures
const TILE_AREA = 190 * 170; // the least square pixels for a picture of the grid
const SCREENS = [24, 20, 12, 6]; // pictures in the grid

const answers = new Answers(render);
const viewer = new Viewer($("stage"));
const comparer = new Viewer($("example"));

let view = "one";
let shown = null; // the id of the picture on the stage
let draft; // its mark, if that was changed and not yet saved
let first = []; // ids that come before the other open ones: picked out of the grid, or undone
let screen = null; // the grid: its ids, those picked out, and when the last picture came
let chosen = null; // the class whose past answers are listed; "" stands for the skipped
let compared = null; // the class and the number of the example beside the picture
let offered = []; // the names that Enter can give while the search field has text
let highlighted = 0;
let typingNumber = false;

const rows = () => [...answers.rows.values()];
const rowsOf = (name) => rows().filter((row) => row.label === name && !isOpen(row));
const pictureOf = (id, size = "screen") => `picture/${id}?size=${size}`;
const classNamed = (text) => answers.state.classes.find(({ name }) => name.toLowerCase() === text.toLowerCase());
const isSeen = (since, by) => Boolean(since) && performance.now() - since >= SOONEST[by];
const inputOf = (event) => (event.detail ? "tap" : "key");
const screenOf = (ids) => ({ ids, odd: new Set(), shownAt: null });
const isBrowsing = () => view === "past" && !shown;

function examplesOf(name, size) {
  const { examples = 0 } = classNamed(name) ?? {};
  const source = Array.from({ length: examples }, (_, number) => `example/${number}?size=${size}&name=${encodeURIComponent(name)}`);
  return [...source, ...rowsOf(name).slice(0, EXAMPLES).map(({ id }) => pictureOf(id, size))].slice(0, EXAMPLES);
}

// What the keys and buttons do

// Give a class, or a skip for "", to what is on the screen. Among past answers, list that class.
function choose(label, by) {
  if (isBrowsing()) {
    chosen = label;
    clearSearch();
  } else if (shown && (isSeen(viewer.shownAt, by) || (viewer.failed && !label))) {
    const row = answers.rows.get(shown);
    const change = { label, skipped: !label, ...(draft === undefined ? {} : { mark: draft }) };
    show(null);
    answers.save([row], change, label ? `Saved as ${label}` : "Skipped");
  } else if (!shown && label && isSeen(screen?.shownAt, by)) {
    const { ids, odd } = screen;
    const ordinary = ids.filter((id) => !odd.has(id)).map((id) => answers.rows.get(id)).filter((row) => row && isOpen(row));
    [first, screen] = [ids.filter((id) => odd.has(id)), null];
    clearSearch();
    if (ordinary.length) answers.save(ordinary, { label, skipped: false }, `Saved ${ordinary.length} as ${label}`);
  }
  render();
}

function undo() {
  if (!answers.canUndo) return;
  const ids = answers.undo();
  [first, screen] = view === "grid" && ids.length > 1 ? [[], screenOf(ids)] : [ids, null];
  show(null);
  render();
}

function mark(box) {
  const row = answers.rows.get(shown);
  if (!row || !answers.state.marking) return;
  if (isOpen(row)) draft = box;
  else answers.save([row], { label: row.label, skipped: row.skipped, mark: box }, box ? "Saved the mark" : "Removed the mark");
  render();
}

function show(id) {
  [shown, draft] = [id, undefined];
  viewer.show(id && pictureOf(id), answers.rows.get(id)?.size);
  clearSearch();
}

// Ask again for the pictures that did not load.
function retry() {
  if (viewer.failed) show(shown);
  for (const button of [...$("tiles").children].filter(({ firstChild }) => !firstChild.naturalWidth)) {
    button.remove();
    if (screen?.ids.includes(button.value)) {
      screen.odd.delete(button.value);
      screen.shownAt = null;
    }
  }
}

function compare(name, number) {
  const urls = name === null ? [] : examplesOf(name, "screen");
  compared = urls.length ? { name, number: number % urls.length, count: urls.length } : null;
  comparer.show(compared && urls[compared.number]);
  render();
}

function leave() {
  if (compared) return compare(null);
  if (view === "past") show(null);
  render();
}

function switchTo(name) {
  [view, screen, first] = [name, null, []];
  show(null);
  render();
}

function extend() {
  if (!$("done").hidden && !$("extend").hidden) answers.load({ extend: true });
}

function clearSearch() {
  [$("find").value, highlighted, typingNumber] = ["", 0, false];
  $("find").blur();
}

function search() {
  highlighted = 0;
  render();
  // A number is complete once no longer one starts with it.
  const fits = answers.state.classes.filter(({ key }) => key && key.startsWith($("find").value));
  if (typingNumber && fits.length === 1 && fits[0].key === $("find").value) choose(fits[0].name, "key");
}

// Renaming is merging if the name is taken. Either is one step that can be undone.
function renamingTarget() {
  const typed = $("typed").value.trim();
  const other = classNamed(typed);
  return other && (other.name !== chosen || other.trained) ? other.name : typed;
}

function describeRenaming() {
  const target = renamingTarget();
  const merges = target !== chosen && answers.state.classes.some(({ name }) => name === target);
  const kept = classNamed(chosen)?.trained ? ` The model keeps its own class “${chosen}”.` : "";
  $("confirm").textContent = merges ? `Merge into ${target}` : "Rename";
  $("confirm").disabled = !target || target === chosen;
  $("effect").textContent = `This changes ${counted(rowsOf(chosen).length, "label")}. Name another class to merge the two.${kept}`;
}

function askForName() {
  $("known").replaceChildren(...answers.state.classes.map(({ name }) => element("option", { value: name })));
  $("prompt").textContent = `A new name for “${chosen}”`;
  $("typed").value = "";
  describeRenaming();
  $("renaming").showModal();
}

function rename() {
  const [old, label] = [chosen, renamingTarget()];
  chosen = label;
  answers.save(rowsOf(old), { label, skipped: false }, `${old} is now ${label}`);
}

// Drawing

function render() {
  if (!$("offline").hidden && !answers.offline) retry();
  Object.assign($("offline"), { textContent: answers.offline, hidden: !answers.offline });
  $("problem").hidden = !answers.failures.length;
  $("failures").textContent = answers.failures.join("\n");
  if (!answers.state) return;
  const { state } = answers;
  const open = rows().filter(isOpen).map(({ id }) => id);
  const labelled = rows().filter((row) => row.label).length;
  const goal = Math.max(state.exhausted ? 0 : state.goal, labelled + open.length);
  const coming = goal > labelled + open.length;
  advance(open, coming);

  Object.assign($("bar"), { value: labelled, max: goal || 1 });
  $("count").textContent = `${labelled} of ${goal} labelled`;
  $("status").textContent = answers.status;
  for (const button of document.querySelectorAll("nav button")) button.ariaPressed = button.value === view;
  const section = shown ? "single" : view === "past" ? "past" : screen ? "grid" : "done";
  for (const name of ["single", "grid", "past", "done"]) $(name).hidden = name !== section;
  $("compare").hidden = !compared;
  if (compared) $("caption").textContent = `${compared.name}: example ${compared.number + 1} of ${compared.count}`;
  ({ single: renderSingle, grid: renderGrid, past: renderPast, done: renderEnd })[section](labelled, coming);
  renderClasses(section);
}

// Decide what is on the screen. A picture stays there for as long as it has no answer.
function advance(open, coming) {
  const isWaiting = (id) => open.includes(id);
  answers.screen = 0;
  if (view === "past") {
    if (shown && !answers.rows.has(shown)) show(null);
    return;
  }
  const queue = [...first.filter(isWaiting), ...(view === "one" ? open : [])];
  if (!isWaiting(shown) && shown !== (queue[0] ?? null)) show(queue[0] ?? null);
  for (const id of queue.slice(0, READ_AHEAD + 1)) preload(pictureOf(id));
  if (view !== "grid" || shown || screen?.ids.some(isWaiting)) return;
  const count = SCREENS.find((size) => size * TILE_AREA <= $("work").clientWidth * $("work").clientHeight) ?? SCREENS.at(-1);
  const ready = open.length >= count || (open.length && !coming);
  screen = ready ? screenOf(open.slice(0, count)) : null;
  if (!ready) answers.screen = count;
}

function ask(question, hint = "") {
  [$("question").textContent, $("hint").textContent] = [question, hint];
}

function renderSingle() {
  const row = answers.rows.get(shown);
  const { marking, region } = answers.state;
  const box = draft === undefined ? row.mark : draft;
  viewer.marking = marking && $("marker").ariaPressed === "true";
  viewer.annotate(box, region);
  $("stage").classList.toggle("marking", viewer.marking);
  $("stage").ariaBusy = !viewer.shownAt;
  $("name").textContent = row.name;
  $("scale").textContent = viewer.scale > 1 ? `${viewer.scale.toFixed(1)}×` : "Zoom";
  $("broken").hidden = !viewer.failed;
  $("back").hidden = view !== "past";
  $("marker").hidden = !marking;
  $("unmark").hidden = !(marking && box);
  ask(isOpen(row) ? "Which class is it?" : "Change this answer", marking ? "If it has a defect, first click on it or drag a box around it." : "");
}

function tile(id, properties, onload) {
  const picture = element("img", { src: pictureOf(id, "small"), alt: answers.rows.get(id)?.name ?? "", draggable: false, ...onload });
  return element("button", { className: "tile", value: id, ...properties }, picture);
}

function renderGrid() {
  const { ids, odd } = screen;
  const pick = (id) => () => {
    if (!screen.odd.delete(id)) screen.odd.add(id);
    render();
  };
  const tiles = fill($("tiles"), ids, (id) => tile(id, { onclick: pick(id) }, { onload: render, onerror: render }));
  for (const button of tiles) {
    const { complete, naturalWidth } = button.firstChild;
    if (complete && !naturalWidth) odd.add(button.value); // what cannot be seen is never confirmed
    button.ariaPressed = odd.has(button.value);
    button.disabled = !isOpen(answers.rows.get(button.value) ?? { skipped: true });
  }
  if (tiles.every((button) => button.firstChild.complete)) screen.shownAt ??= performance.now();
  $("tiles").ariaBusy = !screen.shownAt;
  // Take the number of columns with which the pictures are largest.
  const [width, height] = answers.rows.get(ids[0])?.size ?? [1, 1];
  const zoomWith = (columns) => Math.min($("tiles").clientWidth / columns / width, $("tiles").clientHeight / Math.ceil(ids.length / columns) / height);
  const columns = ids.map((_, index) => index + 1).reduce((best, count) => (zoomWith(count) > zoomWith(best) ? count : best));
  $("tiles").style.setProperty("--columns", columns);
  const ordinary = tiles.filter((button) => !button.disabled && !odd.has(button.value)).length;
  ask(odd.size ? `Which class are the other ${ordinary}?` : `Which class are these ${ordinary}?`, "First click on any odd ones. They come next, one by one.");
}

function renderPast() {
  chosen ??= rows().find((row) => !isOpen(row))?.label ?? answers.state.classes[0].name;
  const ids = rowsOf(chosen).map(({ id }) => id).reverse();
  const open = (id) => () => {
    show(id);
    render();
  };
  $("heading").textContent = `${chosen || "Skipped"}: ${counted(ids.length, "picture")}`;
  $("rename").hidden = !chosen || !ids.length;
  fill($("answered"), ids, (id) => tile(id, { onclick: open(id) }, { loading: "lazy" }));
  ask("Show which class?", "Click on a picture to change its answer.");
}

function renderEnd(labelled, coming) {
  $("verdict").textContent = coming ? "Choosing the next pictures…" : `${counted(labelled, "picture")} ${labelled === 1 ? "is" : "are"} labelled`;
  $("advice").textContent = `${answers.state.exhausted ? "No other picture is left. " : ""}Stop the command with Ctrl+C, and then run:`;
  $("next").textContent = answers.state.next;
  $("advice").hidden = $("next").hidden = coming;
  $("extend").hidden = coming || answers.state.exhausted;
  ask("Classes");
}

function classRow({ name, key, title, examples }) {
  const text = element("span", {}, element("bdi", {}, title), element("small"));
  const choice = element("button", { className: "choice", value: name, onclick: (event) => choose(name, inputOf(event)) }, ...(key ? [element("kbd", {}, key)] : []), text);
  const thumbnails = examples.map((src, number) => {
    const picture = element("img", { src, alt: `Show example ${number + 1} of ${name}`, loading: "lazy", draggable: false });
    return element("button", { className: "tile", onclick: () => compare(name, number) }, picture);
  });
  return element("div", {}, choice, ...thumbnails);
}

function renderClasses(section) {
  const typed = $("find").value.trim();
  const place = ({ name }) => (name.toLowerCase() === typed.toLowerCase() ? -0.5 : name.toLowerCase().indexOf(typed.toLowerCase()));
  const compact = answers.state.classes.length > MANY_CLASSES;
  const items = answers.state.classes
    .filter((item) => place(item) > -1)
    .sort((a, b) => place(a) - place(b))
    .map(({ name, key }) => ({ name, key, title: name, examples: examplesOf(name, "small").slice(0, compact ? 1 : EXAMPLES) }));
  if (typed && !classNamed(typed) && !isBrowsing()) items.push({ name: typed, title: `New class “${typed}”`, examples: [] });
  if (!typed && isBrowsing()) items.push({ name: "", key: "s", title: "Skipped", examples: [] });
  offered = typed ? items.map(({ name }) => name) : [];
  const row = answers.rows.get(shown);
  const current = offered[highlighted] ?? (isBrowsing() ? chosen : row?.label || null);
  const counts = new Map();
  for (const { label } of rows().filter((other) => !isOpen(other))) counts.set(label, (counts.get(label) ?? 0) + 1);
  $("classes").classList.toggle("compact", compact);
  for (const { firstChild: button } of fill($("classes"), items, classRow)) {
    button.querySelector("small").textContent = counts.get(button.value) ?? "";
    button.ariaPressed = button.value === current;
    button.disabled = section === "done";
  }
  $("find").disabled = section === "done";
  $("skip").disabled = section !== "single";
  $("undo").disabled = !answers.canUndo;
}

// Input

const COMMANDS = {
  n: () => $("find").focus(),
  s: () => choose("", "key"),
  u: undo,
  backspace: undo,
  delete: () => mark(null),
  escape: leave,
  z: () => viewer.toggleZoom(),
  "+": () => viewer.zoom(viewer.scale * 1.5),
  "=": () => viewer.zoom(viewer.scale * 1.5),
  "-": () => viewer.zoom(viewer.scale / 1.5),
  arrowleft: () => viewer.pan(80, 0),
  arrowright: () => viewer.pan(-80, 0),
  arrowup: () => viewer.pan(0, 80),
  arrowdown: () => viewer.pan(0, -80),
};

function searchKey(event, key) {
  if (key === "enter" && offered.length) choose(offered[highlighted], "key");
  else if (key === "escape") clearSearch();
  else if (key === "arrowdown" || key === "arrowup") highlighted = (highlighted + (key === "arrowup" ? offered.length - 1 : 1)) % offered.length || 0;
  else return;
  event.preventDefault();
  render();
  $("classes").querySelector("[aria-pressed=true]")?.scrollIntoView({ block: "nearest" });
}

document.onkeydown = (event) => {
  if (!answers.state || $("renaming").open || event.altKey || event.isComposing) return;
  let key = event.key.toLowerCase();
  const searching = document.activeElement === $("find");
  // A held key must not label a whole round, be it a class's or Enter on a button.
  const harmless = /^(arrow|page|tab|[-+=])/.test(key) || (searching && key === "backspace");
  if (event.repeat && !harmless) return event.preventDefault();
  if (searching) return searchKey(event, key);
  if (event.ctrlKey || event.metaKey) key = key === "z" ? "u" : "";
  if (key === "enter" && document.activeElement === document.body) return extend();
  const fits = answers.state.classes.filter((item) => key.length === 1 && item.key.startsWith(key));
  const scrolls = key.startsWith("arrow") && !shown;
  if (!(fits.length || Object.hasOwn(COMMANDS, key)) || scrolls) return;
  event.preventDefault();
  document.activeElement.blur(); // or a later Enter would press that button
  if (!fits.length) COMMANDS[key]();
  else if (fits.length === 1 && fits[0].key === key) choose(fits[0].name, "key");
  else if (!$("find").disabled) {
    [$("find").value, typingNumber] = [key, true];
    $("find").focus();
    search();
  }
};

// A button that was clicked does not keep the focus, where Enter or Space would press it again.
document.onmousedown = (event) => {
  if (event.target.closest("button")) event.preventDefault();
};

viewer.onchange = render;
viewer.onmark = mark;
for (const button of document.querySelectorAll("nav button")) button.onclick = () => switchTo(button.value);
$("find").oninput = search;
$("skip").onclick = (event) => choose("", inputOf(event));
$("undo").onclick = undo;
$("zoom").onclick = COMMANDS.z;
$("unmark").onclick = COMMANDS.delete;
$("marker").onclick = () => {
  $("marker").ariaPressed = !viewer.marking;
  render();
};
$("retry").onclick = () => {
  retry();
  render();
};
$("back").onclick = () => switchTo("past");
$("close").onclick = () => compare(null);
$("another").onclick = () => compare(compared.name, compared.number + 1);
$("extend").onclick = extend;
$("rename").onclick = askForName;
$("typed").oninput = describeRenaming;
$("renaming").onsubmit = rename;
$("cancel").onclick = () => $("renaming").close();
$("dismiss").onclick = () => {
  answers.failures = [];
  render();
};
window.onresize = render;
answers.load();
