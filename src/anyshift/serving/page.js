// Names of classes, files, sites and streams only ever become text nodes.

const PART_IMAGES = 32; // at most, so that answers appear while the rest is being sent
const PART_HEADER_BYTES = 2000; // allowed for each file's boundary and name
const REFRESH_MS = 10000; // other clients' pictures change the streams too
const NOVEL = Number(document.documentElement.dataset.novel);
const DRIFT = {
  none: {
    tone: "good", title: "No clear drift",
    advice: "So far, the pictures differ from those that the model learnt from by little more than chance. Nothing needs doing.",
  },
  moderate: {
    tone: "warning", title: "Moderate drift",
    advice: "Some pictures differ from those that the model learnt from. That need not make the answers wrong, so check a few, and check the camera. If answers are wrong, label some pictures and update the model:",
  },
  strong: {
    tone: "bad", title: "Strong drift",
    advice: "Most pictures differ from those that the model learnt from, so its answers may be wrong. Check the camera, the focus and the light. If the change is to stay, label some pictures and update the model:",
  },
};

const $ = (id) => document.getElementById(id);
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const percent = (share) => (share >= 0.9995 ? ">99.9%" : `${(100 * share).toFixed(1)}%`);
const limit = (share) => `${+(100 * share).toPrecision(4)}%`;
const chosen = () => ({ site: $("site").value, stream: $("stream").value.trim() });

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

// Talking to the server

async function call(path, query = {}, options = {}) {
  const token = $("token").value.trim();
  // No server has a token that is not printable ASCII, and a header could not hold one.
  const headers = /^[!-~]+$/.test(token) ? { Authorization: `Bearer ${token}` } : {};
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  const response = await fetch(search.size ? `${path}?${search}` : path, { ...options, headers }).catch((error) => {
    throw options.signal?.aborted ? error : new Error("The server cannot be reached. Check that it still runs, and try again.");
  });
  if (response.ok) return response;
  let { detail } = await response.json().catch(() => ({}));
  if (response.status === 401) {
    $("login").hidden = false;
    const cause = token ? "The server did not accept this token." : "This server needs a token.";
    detail = `${cause} Enter the one that it was started with, in --token or ANYSHIFT_TOKEN.`;
  }
  throw Object.assign(new Error(detail ?? `The server answered with status ${response.status}.`), { status: response.status });
}

function complain(text) {
  Object.assign($("problem"), { textContent: text, hidden: !text });
}

let current = new AbortController();

/** Take the last action's results off the screen, stop it, and run `action` in its place. */
async function start(action) {
  current.abort();
  const { signal } = (current = new AbortController());
  for (const picture of $("answers").querySelectorAll("img")) URL.revokeObjectURL(picture.src);
  for (const id of ["answers", "status"]) $(id).replaceChildren();
  $("progress").hidden = true;
  complain("");
  showStreams();
  try {
    await action(signal);
  } catch (error) {
    if (signal.aborted) return;
    complain(error.message);
    $("problem").scrollIntoView({ block: "nearest" });
  }
  if (!signal.aborted) $("progress").hidden = true;
}

async function describe(signal) {
  const model = await (await call("model", { site: chosen().site }, { signal })).json();
  $("login").hidden = true;
  $("site").replaceChildren(...model.sites.map((name) => new Option(name, name, false, name === model.site)));
  const adapter = model.adapter === "none" ? [] : [`streams adapt with ${model.adapter}`];
  const classes = `${model.classes.length} ${model.classes.length === 1 ? "class" : "classes"}`;
  $("model").textContent = [model.backbone, classes, `${model.decoding.size} px`, ...adapter, `fingerprint ${model.fingerprint}`].join(" · ");
  await readStreams();
  return model;
}

// Streams

let streams = [], reads = 0, listed = "";

async function readStreams() {
  const read = ++reads;
  const found = await call("streams").then((response) => response.json()).catch(() => []);
  if (read !== reads) return;
  streams = found;
  showStreams();
}

function showStreams() {
  const { site, stream } = chosen();
  const state = JSON.stringify([streams, site, stream]);
  if (state === listed) return; // drawing the same again would lose the focus and any selected text
  listed = state;
  const own = streams.find((status) => status.site === site && status.name === stream);
  const buttons = streams.map((status) => streamButton(status, status === own));
  $("streams").replaceChildren(...(buttons.length ? buttons : [element("p", "quiet", "None yet. A stream begins with its first picture.")]));
  $("drift").replaceChildren(...(own ? driftLines(own) : []));
  Object.assign($("drift"), { hidden: !own, className: `message ${DRIFT[own?.drift.level]?.tone ?? ""}` });
}

function streamButton({ name, site, images, drift }, pressed) {
  const about = element("small", "", `${count(images, "picture")} at ${site}`);
  const button = element("button", "", element("span", "", element("bdi", "", name), about));
  if (drift.level) button.append(element("span", `badge ${DRIFT[drift.level].tone}`, DRIFT[drift.level].title));
  button.setAttribute("aria-pressed", pressed);
  button.onclick = () => {
    $("site").value = site;
    $("stream").value = name;
    start(describe);
  };
  return button;
}

function driftLines({ name, site, decision, drift }) {
  const figures = `The last ${count(drift.window, "picture")} of ${name}: mean confidence ${percent(drift.confidence)}`;
  const decided = decision ? [element("small", "", decision)] : [];
  if (!drift.level) return [element("p", "", drift.note), element("small", "", `${figures}.`), ...decided];
  const { title, advice } = DRIFT[drift.level];
  const lines = [element("p", "", element("b", "", `${title}.`), ` ${advice}`)];
  if (drift.level !== "none") {
    lines.push(element("code", "command", "anyshift label RUN IMAGES --labels labels.csv"));
    if (site !== "source") lines.push(element("p", "", "Drift is measured from the training pictures. If this site was made for this camera, some is normal: act when it rises."));
  }
  return [...lines, element("small", "", `${figures}, and drift ${drift.score.toFixed(2)} on a scale of 0 to 1.`), ...decided];
}

async function reset(signal) {
  const { site, stream } = chosen();
  if (!stream) throw new Error("Name a stream first, or choose one from the list.");
  await describe(signal);
  if (!streams.some((status) => status.site === site && status.name === stream)) {
    throw new Error(`The site ${site} has no stream ${stream}, so there is nothing to reset.`);
  }
  await call(`streams/${encodeURIComponent(stream)}`, { site }, { method: "DELETE", signal });
  await readStreams();
  signal.throwIfAborted();
  $("status").textContent = `The stream ${stream} was reset. It starts afresh with its next picture.`;
}

// Sending files. An upload is a file with the path under which it is shown.

const byPath = (a, b) => a.path.localeCompare(b.path, "en", { numeric: true });

async function uploadsIn(entry) {
  if (entry.isFile) return [{ file: await new Promise((...ends) => entry.file(...ends)), path: entry.fullPath.slice(1) }];
  const reader = entry.createReader(), uploads = [];
  // A reader gives a hundred entries at a time.
  for (let some; (some = await new Promise((...ends) => reader.readEntries(...ends))).length; ) {
    uploads.push(...(await Promise.all(some.map(uploadsIn))).flat());
  }
  return inFolder(uploads);
}

/** Sort a folder's uploads, and leave out hidden files such as .DS_Store. */
const inFolder = (uploads) => uploads.filter(({ path }) => !path.includes("/.")).sort(byPath);

/** Split uploads into requests within the limits. Even parts spare an adapter a batch of one. */
function inParts(uploads, limits) {
  const most = Math.ceil(uploads.length / Math.ceil(uploads.length / Math.min(PART_IMAGES, limits.max_images)));
  const parts = [];
  let room = 0;
  for (const upload of uploads) {
    const bytes = upload.file.size + PART_HEADER_BYTES;
    if (bytes > room || parts.at(-1).length === most) {
      parts.push([]);
      room = 1e6 * limits.max_body_mb;
    }
    parts.at(-1).push(upload);
    room -= bytes;
  }
  return parts;
}

async function answersTo(part, query, limits, signal) {
  const refused = (error) => part.map(() => ({ error }));
  if (part[0].file.size > 1e6 * limits.max_body_mb) {
    return refused(`it is larger than the server's limit of ${limits.max_body_mb} MB, which --max-body-mb sets`);
  }
  const body = new FormData();
  for (const { file } of part) body.append("images", file, file.name);
  try {
    return (await (await call("predict", query, { method: "POST", body, signal })).json()).predictions;
  } catch (error) {
    if (error.status !== 415) throw error;
    return refused(part.length > 1 ? "it is not a readable picture" : error.message.replace(`${part[0].file.name}: `, "").replace(/\.$/, ""));
  }
}

const predict = (found) => start(async (signal) => {
  const uploads = await found;
  signal.throwIfAborted();
  if (!uploads.length) throw new Error("There are no files in what was dropped or chosen.");
  const model = await describe(signal), query = chosen(), answers = [];
  for (const part of inParts(uploads, model.limits)) {
    signal.throwIfAborted();
    Object.assign($("progress"), { hidden: false, max: uploads.length, value: answers.length });
    const next = await answersTo(part, query, model.limits, signal);
    signal.throwIfAborted();
    answers.push(...next);
    $("answers").append(...next.map((answer, index) => card(answer, part[index], model.rule, signal)));
    $("status").replaceChildren(...summary(answers, uploads.length));
    if (query.stream) await readStreams();
  }
});

// Answers

function kindOf({ error, abstained, novelty, label }) {
  if (error) return { tone: "bad", name: "Not read" };
  if (abstained) return { tone: "warning", name: "Withheld" };
  return novelty > NOVEL ? { tone: "warning", name: "Very novel" } : { tone: "", name: label };
}

function summary(answers, total) {
  const kinds = Map.groupBy(answers.map(kindOf), ({ tone, name }) => `${tone} ${name}`).values();
  const badges = [...kinds].sort((a, b) => b.length - a.length).map((alike) => element("span", `badge ${alike[0].tone}`, element("bdi", "", alike[0].name), `: ${alike.length}`));
  return [element("b", "", (answers.length < total ? `${answers.length} of ` : "") + count(total, "file")), ...badges];
}

/** Return the classes that reach a threshold of their own, which the rule puts before a likelier one. */
function claimed({ probabilities }, rule) {
  return Object.entries(rule?.class_thresholds ?? {}).filter(([name, least]) => probabilities[name] >= least).map(([name]) => name);
}

function whyWithheld(answer, rule) {
  const top = Math.max(...Object.values(answer.probabilities)), claims = claimed(answer, rule);
  const reasons = [
    top < rule.min_confidence && `its confidence is below the limit of ${limit(rule.min_confidence)}`,
    answer.novelty > rule.max_novelty && `its novelty is above the limit of ${+rule.max_novelty.toPrecision(4)}`,
    claims.length > 1 && `it reaches the thresholds of several classes (${claims.join(", ")})`,
  ].filter(Boolean);
  return `A person should look at this picture, because ${reasons.join(", and ") || "it lies at the limit of the model's rule"}.`;
}

function bar([name, share]) {
  const node = element("div", "bar", element("bdi", "", name), element("span", "", percent(share)));
  node.style.setProperty("--share", `${100 * share}%`);
  return node;
}

function answerLines(answer, rule) {
  if (answer.error) return [element("p", "message bad error", `This file has no answer: ${answer.error}.`)];
  const ranked = Object.entries(answer.probabilities).sort((a, b) => b[1] - a[1]), lines = [];
  const guess = answer.label ?? answer.guess, novel = answer.novelty > NOVEL;
  if (answer.abstained) lines.push(element("p", "message warning abstained", whyWithheld(answer, rule)));
  if (novel) {
    // The probabilities only compare the known classes, and are often highest far from all of them.
    lines.push(element("p", "message warning novel", "It is unlike any picture that the model remembers, so its guess, ", element("bdi", "", guess), ", may well be wrong."));
  } else {
    lines.push(...ranked.slice(0, 3).map(bar));
    if (guess !== ranked[0][0] && claimed(answer, rule).includes(guess)) {
      lines.push(element("small", "", `The rule answers ${guess} from ${limit(rule.class_thresholds[guess])} up.`));
    }
  }
  if (answer.x != null) lines.push(element("small", "", `Strongest evidence at x\u00a0${Math.round(answer.x)},\u00a0y\u00a0${Math.round(answer.y)}`));
  if (answer.novelty != null) lines.push(element("small", "", `Novelty ${answer.novelty.toFixed(2)}, from 0 to 1`));
  return lines;
}

function card(answer, { file, path }, rule, signal) {
  const text = element("div", "", element("small", "", path), element("h3", "", kindOf(answer).name), ...answerLines(answer, rule));
  return element("article", "", ...(answer.error ? [] : [stage(answer, file, signal)]), text);
}

let thumbnails = Promise.resolve();

function stage({ x, y }, file, signal) {
  const picture = Object.assign(new Image(), { loading: "lazy", decoding: "async", alt: "" });
  const frame = element("span", "frame", picture), node = element("button", "stage", frame);
  let original; // the size of a picture of which the server sent a smaller copy
  picture.onload = () => {
    const [width, height] = original ?? [picture.naturalWidth, picture.naturalHeight];
    frame.style.setProperty("--shape", width / height);
    if (x == null) return;
    frame.style.setProperty("--x", `${(100 * x) / width}%`);
    frame.style.setProperty("--y", `${(100 * y) / height}%`);
    frame.append(element("span", "place"));
  };
  // The server decodes what a browser cannot, such as TIFF. One at a time leaves room for others.
  picture.onerror = () => {
    picture.onerror = null;
    URL.revokeObjectURL(picture.src);
    thumbnails = thumbnails.then(async () => {
      const response = await call("thumbnail", {}, { method: "POST", body: file, signal });
      original = response.headers.get("X-Original-Size").split("x").map(Number);
      picture.src = URL.createObjectURL(await response.blob());
    }).catch(() => (node.hidden = true));
  };
  picture.src = URL.createObjectURL(file);
  node.setAttribute("aria-label", `Enlarge ${file.name}`);
  node.onclick = () => {
    $("large").replaceChildren(node.cloneNode(true));
    $("large").showModal();
  };
  return node;
}

// Events

$("large").onclick = () => $("large").close();
$("reset").onclick = () => start(reset);
$("site").onchange = () => start(describe);
$("stream").oninput = () => start(chosen().site ? () => {} : describe);
$("login").onsubmit = (event) => {
  event.preventDefault();
  start(describe);
};
for (const id of ["files", "folder"]) {
  $(`choose-${id}`).onclick = () => $(id).click();
  $(id).onchange = ({ target }) => {
    const uploads = [...target.files].map((file) => ({ file, path: file.webkitRelativePath || file.name }));
    predict(id === "folder" ? inFolder(uploads) : uploads);
    target.value = "";
  };
}
document.ondragover = document.ondragleave = (event) => {
  event.preventDefault();
  $("drop").classList.toggle("over", event.type === "dragover");
};
document.ondrop = (event) => {
  event.preventDefault();
  $("drop").classList.remove("over");
  const found = [...event.dataTransfer.items].filter(({ kind }) => kind === "file").map((item) => {
    const entry = item.webkitGetAsEntry(), file = item.getAsFile();
    return entry?.isDirectory ? uploadsIn(entry) : { file, path: file.name };
  });
  predict(Promise.all(found).then((lists) => lists.flat()));
};
setInterval(() => document.hidden || !$("login").hidden || readStreams(), REFRESH_MS);
start(describe);
