
for (const box of document.querySelectorAll(".timeline")) {
  const LANE = 16, GAP = 5, HEADING = 24, RULER = 24, TALLEST = 520;
  const { rows, kinds, focus } = JSON.parse(box.querySelector("script").textContent);
  const [canvas, scroller, tip, search] =
    ["canvas", ".scroll", ".tip", "input"].map((selector) => box.querySelector(selector));
  const pen = canvas.getContext("2d");

  let height = RULER, first = Infinity, last = -Infinity, group;
  for (const row of rows) {
    row.opensGroup = row.group !== group;
    group = row.group;
    row.top = height + (row.opensGroup ? HEADING : 0);
    row.lanes = row.lane.reduce((a, b) => Math.max(a, b)) + 1;
    height = row.top + row.lanes * LANE + GAP;
    first = Math.min(first, row.start[0]);
    row.start.forEach((start, i) => { last = Math.max(last, start + row.duration[i]); });
  }
  last = Math.max(last, first + 1);
  // The canvas stays in view while its parent scrolls, as a browser limits a canvas's height.
  canvas.parentElement.style.height = `${height}px`;
  canvas.style.height = `${Math.min(height, TALLEST)}px`;

  let [from, to] = focus ?? [first, last];
  const left = () => Math.min(190, canvas.clientWidth / 3);
  const scale = () => (canvas.clientWidth - left()) / (to - from);
  const timeAt = (x) => from + (x - left()) / scale();

  function formatTime(us, step = us / 100) {
    const size = Math.max(Math.abs(us), step);
    const [unit, name] = size >= 1e6 ? [1e6, "s"] : size >= 1e3 ? [1e3, "ms"] : [1, "µs"];
    const digits = step ? Math.min(Math.max(-Math.floor(Math.log10(step / unit)), 0), 9) : 0;
    return `${(us / unit).toFixed(digits)} ${name}`;
  }

  function write(text, x, y, room, color) {
    const fits = Math.floor(room / 6.7);
    pen.fillStyle = color;
    if (fits > 2) pen.fillText(text.length > fits ? `${text.slice(0, fits - 1)}…` : text, x, y);
  }

  function drawSpans(row, top, colors, isWanted) {
    const [edge, width, perUs] = [left(), canvas.clientWidth, scale()];
    const painted = new Array(row.lanes).fill(0);
    for (let i = 0; i < row.start.length && row.start[i] < to; i++) {
      const [kind, lane, end] = [row.kind[i], row.lane[i], row.start[i] + row.duration[i]];
      if (end < from) continue;
      const x = Math.max(edge + (row.start[i] - from) * perUs, edge);
      const size = Math.min(edge + (end - from) * perUs, width) - x;
      // Thousands may fall on one pixel.
      if (x + size < painted[lane] && !(search.value && isWanted[kind])) continue;
      painted[lane] = x + Math.max(size, 1);
      pen.globalAlpha = isWanted[kind] ? 1 : 0.15;
      pen.fillStyle = colors[kind];
      pen.fillRect(x, top + lane * LANE, Math.max(size - (size > 3), 1), LANE - 1);
      write(kinds[kind][0], x + 3, top + lane * LANE + 11.5, size - 5, "#10141a");
    }
    pen.globalAlpha = 1;
  }

  function draw() {
    const [width, visible, ratio] = [canvas.clientWidth, canvas.clientHeight, devicePixelRatio];
    const style = getComputedStyle(box);
    const color = (name) => style.getPropertyValue(`--${name}`);
    [canvas.width, canvas.height] = [width * ratio, visible * ratio];
    pen.scale(ratio, ratio);
    pen.font = `11px ${color("mono")}`;

    const least = 120 / scale(), unit = 10 ** Math.floor(Math.log10(least));
    const step = unit * [1, 2, 5, 10].find((n) => unit * n >= least);
    const ticks = [];
    for (let n = Math.ceil(from / step); n * step < to; n++) ticks.push(n * step);
    pen.fillStyle = color("rule");
    for (const tick of ticks) pen.fillRect(left() + (tick - from) * scale(), 0, 1, visible);

    const wanted = search.value.toLowerCase();
    const isWanted = kinds.map(([name, detail]) => `${name} ${detail}`.toLowerCase().includes(wanted));
    const palette = [];
    const colors = kinds.map((kind) => (palette[kind[2]] ??= color(`c${kind[2]}`)));
    for (const row of rows) {
      const top = row.top - scroller.scrollTop;
      if (top - HEADING > visible || top + row.lanes * LANE < 0) continue;
      if (row.opensGroup) {
        pen.fillStyle = color("shade");
        pen.fillRect(0, top - HEADING, width, HEADING - 4);
        write(row.group, 8, top - 10, width, color("ink"));
      }
      write(row.name, 16, top + 11.5, left() - 20, color("faint"));
      drawSpans(row, top, colors, isWanted);
    }

    pen.fillStyle = color("paper");
    pen.fillRect(0, 0, width, RULER);
    for (const tick of ticks) {
      write(formatTime(tick, step), left() + (tick - from) * scale(), 16, 120, color("faint"));
    }
    Object.assign(canvas.dataset, { from, to });
  }

  function show(start, length) {
    from = Math.max(first, Math.min(start, last - length));
    to = from + length;
    tip.hidden = true;
    draw();
  }

  function zoom(factor, around = (from + to) / 2) {
    const length = Math.min(Math.max((to - from) * factor, 0.1), last - first);
    show(around - ((around - from) * length) / (to - from), length);
  }

  const pan = (share) => show(from + share * (to - from), to - from);

  function describe({ offsetX, offsetY, clientX, clientY }) {
    const y = offsetY + scroller.scrollTop, time = timeAt(offsetX);
    const row = rows.find((each) => y >= each.top && y < each.top + each.lanes * LANE);
    const find = (slack) => row.start.findIndex((start, i) =>
      row.lane[i] === Math.floor((y - row.top) / LANE) &&
      start - slack <= time && time <= start + row.duration[i] + slack);
    const i = row && offsetX > left() && offsetY > RULER
      ? [find(0), find(2 / scale())].find((found) => found >= 0)
      : undefined;
    tip.hidden = i === undefined;
    if (tip.hidden) return;
    const [name, detail] = kinds[row.kind[i]];
    tip.textContent = `${name}\n${formatTime(row.duration[i])}\n${detail}`;
    tip.style.left = `${Math.max(Math.min(clientX + 14, innerWidth - tip.offsetWidth - 20), 0)}px`;
    tip.style.top = `${Math.min(clientY + 14, innerHeight - tip.offsetHeight)}px`;
  }

  const actions = {
    in: () => zoom(0.5), out: () => zoom(2), all: () => zoom(Infinity),
    w: () => zoom(0.7), s: () => zoom(1 / 0.7), a: () => pan(-0.15), d: () => pan(0.15),
  };
  for (const button of box.querySelectorAll("button")) {
    button.addEventListener("click", actions[button.dataset.zoom]);
  }
  canvas.addEventListener("keydown", (event) => {
    if (!event.ctrlKey && !event.metaKey) actions[event.key]?.();
  });
  canvas.addEventListener("dblclick", (event) => zoom(0.25, timeAt(event.offsetX)));
  canvas.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoom(Math.exp(event.deltaY / 300), timeAt(event.offsetX));
  }, { passive: false });
  canvas.addEventListener("pointerdown", (event) => canvas.setPointerCapture(event.pointerId));
  canvas.addEventListener("pointermove", (event) => {
    if (event.buttons) show(from - event.movementX / scale(), to - from);
    else describe(event);
  });
  canvas.addEventListener("pointerleave", () => { tip.hidden = true; });
  scroller.addEventListener("scroll", draw);
  search.addEventListener("input", draw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  new ResizeObserver(draw).observe(canvas);
}
