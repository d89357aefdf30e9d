// Draws the timelines that timeline.py writes, and lets the reader zoom, pan and search them.
// Times are in microseconds, and sizes in CSS pixels.

const LANE_HEIGHT = 16;
const ROW_GAP = 5;
const HEADING_HEIGHT = 24;
const RULER_HEIGHT = 24;
const MAX_CANVAS_HEIGHT = 520;
const MAX_LABEL_WIDTH = 190;
const MIN_TICK_SPACING = 120;
const CHARACTER_WIDTH = 6.7;
const TEXT_BASELINE = 11.5;
// It is readable on every span's color, on a light page and on a dark one.
const SPAN_TEXT_COLOR = "#10141a";

// Shows enough digits to tell apart two times that are `step` apart.
function formatTime(time, step = time / 100) {
  const size = Math.max(Math.abs(time), step);
  const [unit, name] = [[1e6, "s"], [1e3, "ms"]].find(([least]) => size >= least) ?? [1, "µs"];
  const digits = step ? Math.min(Math.max(-Math.floor(Math.log10(step / unit)), 0), 9) : 0;
  return `${(time / unit).toFixed(digits)} ${name}`;
}

// Gives each row its place. Returns the height of all rows, and their first and last moments.
function layOut(rows) {
  let height = RULER_HEIGHT;
  let first = Infinity;
  let last = -Infinity;
  let group;
  for (const row of rows) {
    row.opensGroup = row.group !== group;
    group = row.group;
    row.top = height + (row.opensGroup ? HEADING_HEIGHT : 0);
    row.laneCount = row.lane.reduce((a, b) => Math.max(a, b)) + 1;
    row.height = row.laneCount * LANE_HEIGHT;
    height = row.top + row.height + ROW_GAP;
    first = Math.min(first, row.start[0]);
    row.start.forEach((start, i) => { last = Math.max(last, start + row.duration[i]); });
  }
  return { height, first, last: Math.max(last, first + 1) };
}

for (const box of document.querySelectorAll(".timeline")) {
  const data = JSON.parse(box.querySelector("script").textContent);
  const rows = data.rows;
  const kinds = data.kinds.map(([name, detail, color]) => ({ name, detail, color }));
  const canvas = box.querySelector("canvas");
  const scroller = box.querySelector(".scroll");
  const tip = box.querySelector(".tip");
  const search = box.querySelector("input");
  const context = canvas.getContext("2d");

  const { height, first, last } = layOut(rows);
  // A browser limits a canvas's height, so the canvas stays in view while its parent scrolls.
  canvas.parentElement.style.height = `${height}px`;
  canvas.style.height = `${Math.min(height, MAX_CANVAS_HEIGHT)}px`;

  // The interval that is in view.
  let [from, to] = data.focus ?? [first, last];
  const labelWidth = () => Math.min(MAX_LABEL_WIDTH, canvas.clientWidth / 3);
  const pixelsPerUs = () => (canvas.clientWidth - labelWidth()) / (to - from);
  const timeAt = (x) => from + (x - labelWidth()) / pixelsPerUs();
  const xAt = (time) => labelWidth() + (time - from) * pixelsPerUs();

  // Writes as much of the text as fits into `room`.
  function write(text, x, y, room, color) {
    const fitting = Math.floor(room / CHARACTER_WIDTH);
    if (fitting <= 2) return;
    context.fillStyle = color;
    context.fillText(text.length > fitting ? `${text.slice(0, fitting - 1)}…` : text, x, y);
  }

  // `colors` and `matchesSearch` have an entry for each kind.
  function drawSpans(row, top, colors, matchesSearch) {
    // Reading the canvas's width is slow, so it is done once and not for each span.
    const left = labelWidth();
    const right = canvas.clientWidth;
    const scale = pixelsPerUs();
    const paintedUntil = new Array(row.laneCount).fill(0);
    for (let i = 0; i < row.start.length && row.start[i] < to; i++) {
      const end = row.start[i] + row.duration[i];
      if (end < from) continue;
      const kind = row.kind[i];
      const lane = row.lane[i];
      const x = Math.max(left + (row.start[i] - from) * scale, left);
      const width = Math.min(left + (end - from) * scale, right) - x;
      // Thousands of spans may fall on one pixel. Only those that are searched for paint it again.
      if (x + width < paintedUntil[lane] && !(search.value && matchesSearch[kind])) continue;
      paintedUntil[lane] = x + Math.max(width, 1);
      const y = top + lane * LANE_HEIGHT;
      const gap = width > 3 ? 1 : 0;
      context.globalAlpha = matchesSearch[kind] ? 1 : 0.15;
      context.fillStyle = colors[kind];
      context.fillRect(x, y, Math.max(width - gap, 1), LANE_HEIGHT - 1);
      write(kinds[kind].name, x + 3, y + TEXT_BASELINE, width - 5, SPAN_TEXT_COLOR);
    }
    context.globalAlpha = 1;
  }

  function drawRows(themeColor) {
    const wanted = search.value.toLowerCase();
    const matchesSearch = kinds.map(({ name, detail }) =>
      `${name} ${detail}`.toLowerCase().includes(wanted));
    const palette = [];
    const colors = kinds.map(({ color }) => (palette[color] ??= themeColor(`c${color}`)));
    for (const row of rows) {
      const top = row.top - scroller.scrollTop;
      if (top - HEADING_HEIGHT > canvas.clientHeight || top + row.height < 0) continue;
      if (row.opensGroup) {
        context.fillStyle = themeColor("shade");
        context.fillRect(0, top - HEADING_HEIGHT, canvas.clientWidth, HEADING_HEIGHT - 4);
        write(row.group, 8, top - 10, canvas.clientWidth, themeColor("ink"));
      }
      write(row.name, 16, top + TEXT_BASELINE, labelWidth() - 20, themeColor("faint"));
      drawSpans(row, top, colors, matchesSearch);
    }
  }

  // The ticks in view, which are multiples of 1, 2 or 5 times a power of ten.
  function rulerTicks() {
    const leastStep = MIN_TICK_SPACING / pixelsPerUs();
    const unit = 10 ** Math.floor(Math.log10(leastStep));
    const step = unit * [1, 2, 5, 10].find((factor) => unit * factor >= leastStep);
    const ticks = [];
    for (let n = Math.ceil(from / step); n * step < to; n++) ticks.push(n * step);
    return { ticks, step };
  }

  function draw() {
    const style = getComputedStyle(box);
    const themeColor = (name) => style.getPropertyValue(`--${name}`);
    // Setting the size also clears the canvas.
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = `11px ${style.getPropertyValue("--mono")}`;

    const { ticks, step } = rulerTicks();
    context.fillStyle = themeColor("rule");
    for (const tick of ticks) context.fillRect(xAt(tick), 0, 1, canvas.clientHeight);
    drawRows(themeColor);
    // The ruler comes last, so that it covers the rows that have scrolled under it.
    context.fillStyle = themeColor("paper");
    context.fillRect(0, 0, canvas.clientWidth, RULER_HEIGHT);
    for (const tick of ticks) {
      write(formatTime(tick, step), xAt(tick), 16, MIN_TICK_SPACING, themeColor("faint"));
    }
    // Tests read the interval from here.
    Object.assign(canvas.dataset, { from, to });
  }

  function show(start, length) {
    from = Math.max(first, Math.min(start, last - length));
    to = from + length;
    tip.hidden = true;
    draw();
  }

  // Multiplies the length in view by `factor`, and keeps the time `around` in its place.
  function zoom(factor, around = (from + to) / 2) {
    const length = Math.min(Math.max((to - from) * factor, 0.1), last - first);
    show(around - ((around - from) * length) / (to - from), length);
  }

  const pan = (share) => show(from + share * (to - from), to - from);

  // The row and the index of the span at a point of the canvas, or undefined if there is none.
  function spanAt(x, canvasY) {
    const y = canvasY + scroller.scrollTop;
    const row = rows.find((each) => y >= each.top && y < each.top + each.height);
    if (!row || x <= labelWidth() || canvasY <= RULER_HEIGHT) return undefined;
    const lane = Math.floor((y - row.top) / LANE_HEIGHT);
    const time = timeAt(x);
    // A span that is too thin to hit is found from two pixels away.
    for (const slack of [0, 2 / pixelsPerUs()]) {
      const index = row.start.findIndex((start, i) =>
        row.lane[i] === lane && start - slack <= time && time <= start + row.duration[i] + slack);
      if (index >= 0) return { row, index };
    }
    return undefined;
  }

  function showTip({ offsetX, offsetY, clientX, clientY }) {
    const span = spanAt(offsetX, offsetY);
    tip.hidden = span === undefined;
    if (tip.hidden) return;
    const { name, detail } = kinds[span.row.kind[span.index]];
    tip.textContent = `${name}\n${formatTime(span.row.duration[span.index])}\n${detail}`;
    tip.style.left = `${Math.max(Math.min(clientX + 14, innerWidth - tip.offsetWidth - 20), 0)}px`;
    tip.style.top = `${Math.min(clientY + 14, innerHeight - tip.offsetHeight)}px`;
  }

  const buttonActions = { in: () => zoom(0.5), out: () => zoom(2), all: () => zoom(Infinity) };
  const keyActions = {
    w: () => zoom(0.7),
    s: () => zoom(1 / 0.7),
    a: () => pan(-0.15),
    d: () => pan(0.15),
  };
  for (const button of box.querySelectorAll("button")) {
    button.addEventListener("click", buttonActions[button.dataset.zoom]);
  }
  canvas.addEventListener("keydown", (event) => {
    if (!event.ctrlKey && !event.metaKey) keyActions[event.key]?.();
  });
  canvas.addEventListener("dblclick", (event) => zoom(0.25, timeAt(event.offsetX)));
  canvas.addEventListener("wheel", (event) => {
    // The wheel alone scrolls the page.
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoom(Math.exp(event.deltaY / 300), timeAt(event.offsetX));
  }, { passive: false });
  canvas.addEventListener("pointerdown", (event) => canvas.setPointerCapture(event.pointerId));
  canvas.addEventListener("pointermove", (event) => {
    if (event.buttons) show(from - event.movementX / pixelsPerUs(), to - from);
    else showTip(event);
  });
  canvas.addEventListener("pointerleave", () => { tip.hidden = true; });
  scroller.addEventListener("scroll", draw);
  search.addEventListener("input", draw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  new ResizeObserver(draw).observe(canvas);
}
