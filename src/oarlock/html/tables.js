"use strict";

for (const box of document.querySelectorAll(".table")) {
  const body = box.querySelector("tbody");
  const headers = [...box.querySelectorAll("th")];

  headers.forEach((header, column) => header.addEventListener("click", () => {
    const isFigure = header.classList.contains("figure");
    const before = header.ariaSort;
    const descends = before ? before === "ascending" : isFigure;
    for (const other of headers) other.ariaSort = null;
    header.ariaSort = descends ? "descending" : "ascending";
    body.append(...[...body.rows].sort((first, second) => {
      const [a, b] = [first.cells[column], second.cells[column]];
      const unknown = a.classList.contains("unknown") - b.classList.contains("unknown");
      const order = isFigure
        ? a.dataset.value - b.dataset.value
        : a.textContent.localeCompare(b.textContent, undefined, { numeric: true });
      return unknown || (descends ? -order : order) || 0;
    }));
  }));

  box.querySelector("input")?.addEventListener("input", ({ target }) => {
    const wanted = target.value.toLowerCase();
    for (const row of body.rows) {
      row.hidden = ![...row.cells].some((cell) => cell.title.toLowerCase().includes(wanted));
    }
  });
}
