// One picture, which can be zoomed, moved and marked.
import { element } from "./dom.js";

const CLICK = 6; // a pointer that moves fewer pixels than this has clicked
const LARGEST_PIXEL = 8; // screen pixels, to which zooming can enlarge one of the picture's
const KEPT = 8; // pictures that stay decoded
const pictures = new Map();

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

export function preload(url) {
  if (!pictures.has(url)) {
    const picture = element("img", { src: url, alt: "", draggable: false });
    pictures.set(url, picture.decode().then(() => picture, () => void pictures.delete(url)));
    if (pictures.size > KEPT) pictures.delete(pictures.keys().next().value);
  }
  return pictures.get(url);
}

export class Viewer {
  shownAt = null; // when the picture appeared, if it has
  failed = false;
  scale = 1;
  marking = false; // whether one pointer marks, or else moves the picture
  onchange = () => {};
  onmark = () => {};
  #url = null;
  #size = [1, 1]; // of the original, in whose pixels marks are given
  #offset = [0, 0]; // of the picture's centre from the stage's
  #sharp = false; // whether the original's own pixels were asked for
  #pointers = new Map();
  #drag = null;
  #mark = null;
  #picture = element("img");
  #box = element("div", { className: "mark", hidden: true });
  #region = element("div", { className: "region", hidden: true });
  #frame = element("div", { className: "frame" }, this.#picture, this.#region, this.#box);

  constructor(stage) {
    this.stage = stage;
    stage.prepend(this.#frame);
    stage.onpointerdown = (event) => this.#press(event);
    stage.onpointermove = (event) => this.#move(event);
    stage.onpointerup = stage.onpointercancel = (event) => this.#release(event);
    stage.onwheel = (event) => {
      event.preventDefault();
      this.zoom(this.scale * Math.exp(-event.deltaY / (event.ctrlKey ? 100 : 400)), this.#fromCentre(event));
    };
    new ResizeObserver(() => this.pan(0, 0)).observe(stage);
  }

  // Show the picture at `url`, or none. Without a `size`, it is taken to be the original's.
  async show(url, size) {
    Object.assign(this, { shownAt: null, failed: false, scale: 1 });
    [this.#url, this.#sharp, this.#drag, this.#frame.hidden] = [url, false, null, true];
    const picture = url && (await preload(url));
    if (!url || url !== this.#url) return;
    if (picture) {
      this.#size = size ?? [picture.naturalWidth, picture.naturalHeight];
      this.#put(picture);
      this.pan(0, 0);
      [this.#frame.hidden, this.shownAt] = [false, performance.now()];
    }
    this.failed = !picture;
    this.onchange();
  }

  // Draw a mark and the region that the model reads. Each is left, top, right and bottom, or null.
  annotate(mark, region) {
    this.#mark = mark;
    if (!this.#drag?.marks) this.#draw(this.#box, mark);
    this.#draw(this.#region, region);
  }

  // Zoom, and keep the point at `centre` from the stage's centre where it is.
  zoom(scale, centre = [0, 0]) {
    scale = clamp(scale, 1, Math.max(8, LARGEST_PIXEL / this.#fit));
    this.#offset = this.#offset.map((offset, axis) => centre[axis] + ((offset - centre[axis]) * scale) / this.scale);
    this.scale = scale;
    this.pan(0, 0);
    this.onchange();
  }

  toggleZoom(centre) {
    this.zoom(this.scale > 1 ? 1 : Math.max(3, 1 / this.#fit), centre);
  }

  pan(...steps) {
    const room = [this.stage.clientWidth, this.stage.clientHeight];
    const sides = this.#size.map((side) => side * this.#fit * this.scale);
    const slack = sides.map((side, axis) => Math.max(0, side - room[axis]) / 2);
    this.#offset = this.#offset.map((offset, axis) => clamp(offset + steps[axis], -slack[axis], slack[axis]));
    const [left, top] = this.#offset.map((offset, axis) => `${offset + (room[axis] - sides[axis]) / 2}px`);
    Object.assign(this.#frame.style, { left, top, width: `${sides[0]}px`, height: `${sides[1]}px` });
    this.stage.classList.toggle("zoomed", this.scale > 1);
    const copy = this.#picture.naturalWidth;
    if (this.shownAt && (this.scale > 1 || (copy < this.#size[0] && copy < sides[0] * devicePixelRatio))) this.#sharpen();
  }

  get #fit() {
    return Math.min(this.stage.clientWidth / this.#size[0], this.stage.clientHeight / this.#size[1]) || 1;
  }

  async #sharpen() {
    if (this.#sharp) return;
    this.#sharp = true;
    const url = this.#url;
    const picture = element("img", { src: url.replace("size=screen", "size=full"), alt: "", draggable: false });
    picture.onload = () => url === this.#url && this.#put(picture);
    picture.onerror = () => url === this.#url && (this.#sharp = false);
  }

  #put(picture) {
    this.#picture.replaceWith((this.#picture = picture.isConnected ? picture.cloneNode() : picture));
  }

  #draw(node, box) {
    node.hidden = !box;
    if (!box) return;
    const [left, top, right, bottom] = box.map((side, index) => (100 * side) / this.#size[index % 2]);
    Object.assign(node.style, { left: `${left}%`, top: `${top}%`, width: `${right - left}%`, height: `${bottom - top}%` });
    node.classList.toggle("point", left === right && top === bottom);
  }

  #fromCentre({ clientX, clientY }) {
    const { x, y, width, height } = this.stage.getBoundingClientRect();
    return [clientX - x - width / 2, clientY - y - height / 2];
  }

  #inPixels(point) {
    return point.map((place, axis) => (place - this.#offset[axis]) / (this.#fit * this.scale) + this.#size[axis] / 2);
  }

  // Return the box between two points of the picture, or null if it lies outside.
  #boxOf(start, end) {
    const [low, high] = [Math.min, Math.max].map((pick) => start.map((place, axis) => pick(place, end[axis])));
    if (this.#size.some((side, axis) => low[axis] > side || high[axis] < 0)) return null;
    return [...low, ...high].map((side, index) => clamp(Math.round(side), 0, this.#size[index % 2]));
  }

  #press(event) {
    if (!this.shownAt || event.button > 1) return;
    const point = this.#fromCentre(event);
    this.stage.setPointerCapture(event.pointerId);
    this.#pointers.set(event.pointerId, point);
    const marks = this.marking && event.button === 0 && !event.shiftKey;
    this.#drag = this.#pointers.size === 1 ? { marks, point, start: this.#inPixels(point), moved: false } : null;
    this.#draw(this.#box, this.#mark);
  }

  #move(event) {
    const before = this.#pointers.get(event.pointerId);
    if (!before) return;
    const point = this.#fromCentre(event);
    const distance = (from, to) => Math.hypot(to[0] - from[0], to[1] - from[1]);
    const other = [...this.#pointers.values()].find((place) => place !== before);
    const step = point.map((place, axis) => place - before[axis]);
    this.#pointers.set(event.pointerId, point);
    if (other) {
      const middle = before.map((place, axis) => (place + other[axis]) / 2);
      this.zoom((this.scale * distance(other, point)) / (distance(other, before) || 1), middle);
      this.pan(step[0] / 2, step[1] / 2);
    } else if (this.#drag) {
      this.#drag.moved ||= distance(this.#drag.point, point) >= CLICK;
      if (!this.#drag.marks) this.pan(...step);
      else if (this.#drag.moved) this.#draw(this.#box, this.#boxOf(this.#drag.start, this.#inPixels(point)));
    }
  }

  #release(event) {
    const [drag, point] = [this.#drag, this.#fromCentre(event)];
    this.#pointers.delete(event.pointerId);
    this.#drag = null;
    this.#draw(this.#box, this.#mark);
    if (!drag || event.type === "pointercancel") return;
    const box = drag.marks && this.#boxOf(drag.start, drag.moved ? this.#inPixels(point) : drag.start);
    if (box) this.onmark(box);
    else if (!drag.marks && !drag.moved) this.toggleZoom(point);
  }
}
