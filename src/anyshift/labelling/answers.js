// The label file as the page knows it: the server's last state, under the answers given since.
const POLL = 1000; // ms between looks for changes by another user or a spreadsheet

export const isOpen = (row) => !row.label && !row.skipped;

async function post(path, value) {
  const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(value) };
  const response = await fetch(path, request).catch(() => {
    throw new Error("The server does not answer. If the command has stopped, run it again.");
  });
  const content = await response.json().catch(() => null);
  if (response.ok && content) return content;
  throw new Error(typeof content?.detail === "string" ? content.detail : `The server failed (${response.status}).`);
}

export class Answers {
  state = null;
  rows = new Map();
  offline = ""; // why the last state did not come
  failures = []; // the answers that were not saved, until they are dismissed
  status = "";
  screen = 0; // how many open pictures the grid is waiting for
  #batches = []; // answers that `state` may not show yet
  #undoable = [];
  #saving = Promise.resolve(); // answers reach the file in the order given
  #loading = false;
  #next = null; // the request that waits for the present one
  #tabs = new BroadcastChannel("answers");

  constructor(onchange) {
    this.onchange = onchange;
    this.#tabs.onmessage = window.onfocus = () => this.load();
    window.onbeforeunload = (event) => {
      if (this.#batches.some((batch) => !batch.saved)) event.preventDefault();
    };
    setInterval(() => this.#loading || this.load(), POLL);
  }

  get canUndo() {
    return this.#undoable.length > 0;
  }

  async load(wish = {}) {
    this.#next = { ...this.#next, ...wish };
    if (this.#loading) return;
    this.#loading = true;
    while (this.#next) {
      const request = { ...this.#next, screen: this.screen, version: this.state?.version };
      const saved = this.#batches.filter((batch) => batch.saved);
      const wasOffline = this.offline;
      this.#next = null;
      try {
        const fresh = await post("state", request);
        this.offline = "";
        if (!(fresh.version || saved.length || wasOffline)) continue;
        if (fresh.version) this.state = fresh;
        this.status ||= `Answers are saved in ${this.state.file}`;
        this.#batches = this.#batches.filter((batch) => !saved.includes(batch));
      } catch (error) {
        this.offline = error.message;
      }
      this.#update();
    }
    this.#loading = false;
  }

  // Give each of `rows` the same `change`: a label, whether it is skipped, and perhaps a mark.
  save(rows, change, message) {
    const answers = rows.map(({ id, label }) => ({ id, ...change, was: label }));
    const undoing = rows.map((row) => ({ id: row.id, ...Object.fromEntries(Object.keys(change).map((key) => [key, row[key]])), was: change.label }));
    this.#undoable.push(undoing);
    this.#send(answers, message, (lost) => {
      const kept = undoing.filter(({ id }) => !lost.includes(id));
      undoing.splice(0, Infinity, ...kept);
      this.#undoable = this.#undoable.filter((step) => step.length);
    });
  }

  // Take back this tab's last step, and return the ids of its rows.
  undo() {
    const step = this.#undoable.pop() ?? [];
    if (step.length) this.#send([...step], "Undone", () => {});
    return step.map(({ id }) => id);
  }

  #send(answers, message, onlost) {
    const batch = { answers, saved: false };
    this.#batches.push(batch);
    this.#saving = this.#saving.then(async () => {
      let lost = answers.map(({ id }) => id);
      let cause = "It was answered elsewhere meanwhile, and that answer stays.";
      try {
        lost = (await post("answer", answers)).refused;
        this.#tabs.postMessage("saved");
      } catch (error) {
        cause = error.message;
      }
      this.status = lost.length ? "Not saved" : message;
      if (lost.length) {
        const what = lost.length > 1 ? `${lost.length} pictures` : (this.rows.get(lost[0])?.name ?? "a picture");
        this.failures.push(`The answer for ${what} was not saved. ${cause}`);
        onlost(lost);
      }
      Object.assign(batch, { answers: answers.filter(({ id }) => !lost.includes(id)), saved: true });
      this.#update();
      this.load();
    });
    this.#update();
  }

  #update() {
    this.rows = new Map(this.state?.rows.map((row) => [row.id, row]));
    for (const answer of this.#batches.flatMap((batch) => batch.answers)) {
      if (this.rows.has(answer.id)) this.rows.set(answer.id, { ...this.rows.get(answer.id), ...answer });
    }
    this.onchange();
  }
}
