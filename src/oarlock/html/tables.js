"use strict";

// Sorts and filters the tables that tables.py writes.

// Orders two cells of a column from the least up.
function compareCells(a, b, areFigures) {
  if (areFigures) return a.dataset.value - b.dataset.value;
  return a.textContent.localeCompare(b.textContent, undefined, { numeric: true });
}

// Cells that are unknown go last, in either direction.
function sortRows(body, column, areFigures, descending) {
  const isUnknown = (row) => row.cells[column].classList.contains("unknown");
  const rows = [...body.rows];
  const known = rows.filter((row) => !isUnknown(row));
  const direction = descending ? -1 : 1;
  known.sort((a, b) => direction * compareCells(a.cells[column], b.cells[column], areFigures));
  body.append(...known, ...rows.filter(isUnknown));
}

for (const box of document.querySelectorAll(".table")) {
  const body = box.querySelector("tbody");
  const headers = [...box.querySelectorAll("th")];

  headers.forEach((header, column) => header.addEventListener("click", () => {
    const areFigures = header.classList.contains("figure");
    // The first click puts the largest figures first, and each further click reverses the order.
    const descending = header.ariaSort ? header.ariaSort === "ascending" : areFigures;
    for (const other of headers) other.ariaSort = null;
    header.ariaSort = descending ? "descending" : "ascending";
    sortRows(body, column, areFigures, descending);
  }));

  // A cell's title has its whole text, even where the cell shows only a part.
  box.querySelector("input")?.addEventListener("input", ({ target }) => {
    const wanted = target.value.toLowerCase();
    for (const row of body.rows) {
      row.hidden = ![...row.cells].some((cell) => cell.title.toLowerCase().includes(wanted));
    }
  });
}
