"use strict";
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);
const items = all("main [data-kernel]");
const edges = all(".edge");
const membersOf = ({ dataset }) => dataset.members?.split(" ") ?? [dataset.kernel];
let selected = null;

function select(key) {
  selected = key;
  const details = byId(key).content.cloneNode(true);
  const code = details.querySelector("[data-listing]");
  code.textContent = byId(code.dataset.listing).content.textContent;
  byId("details").replaceChildren(details);
  byId("details").scrollTop = 0;
  for (const item of items) item.classList.toggle("selected", membersOf(item).includes(key));
  for (const edge of edges) {
    edge.classList.toggle("selected", edge.dataset.writer === key || edge.dataset.reader === key);
  }
}

// Scrolls this pane alone: `scrollIntoView` would move the notebook around it too.
function reveal() {
  const pane = document.querySelector("main");
  const view = pane.getBoundingClientRect();
  const box = pane.querySelector(":scope > :not([hidden]) [data-kernel].selected")?.getBoundingClientRect();
  if (box && (box.top < view.top || box.bottom > view.bottom)) {
    pane.scrollTop += box.top - view.top - view.height / 4;
  }
}

function show(view) {
  for (const button of all("[data-view]")) {
    button.setAttribute("aria-pressed", button.dataset.view === view);
    byId(button.dataset.view).hidden = button.dataset.view !== view;
  }
  reveal();
}

// The first column goes back to the order in which kernels run. The others put the largest first.
function sortBy(heading) {
  const column = heading.cellIndex;
  for (const other of all("th")) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", column ? "descending" : "ascending");
  const body = document.querySelector("tbody");
  const value = (row) => Number(row.cells[column].dataset.value);
  body.append(...[...body.rows].sort((a, b) => value(b) - value(a)));
}

const words = new Map(
  all(".kernel").map(({ dataset: { kernel } }) => [
    kernel,
    all("h2, [data-searched]", byId(kernel).content).map((x) => x.textContent).join("\n").toLowerCase(),
  ]),
);

function matches() {
  const wanted = byId("filter").value.trim().toLowerCase();
  return [...words.keys()].filter((key) => words.get(key).includes(wanted));
}

// Goes to the match after the selected kernel, or with no step stays on it if it matches.
function goToMatch(step) {
  const found = matches();
  if (!found.length) return;
  select(found[Math.max(0, found.indexOf(selected) + step) % found.length]);
  reveal();
}

byId("filter").addEventListener("input", ({ target }) => {
  const found = new Set(matches());
  for (const item of items) item.classList.toggle("unmatched", !membersOf(item).some((key) => found.has(key)));
  byId("found").value = target.value ? `${found.size} of ${words.size}` : "";
  goToMatch(0);
});

function activate({ target }) {
  const item = target.closest("[data-kernel]");
  if (item) {
    const isLink = item.matches("button");
    select(item.dataset.kernel);
    if (isLink) reveal();
  } else if (target.dataset.view) {
    show(target.dataset.view);
  } else if (target.closest("th")) {
    sortBy(target.closest("th"));
  }
}

document.addEventListener("click", activate);
document.addEventListener("keydown", (event) => {
  if (event.key !== "Enter") return;
  if (event.target.id === "filter") goToMatch(1);
  else if (event.target.matches("main [data-kernel]")) activate(event);
});

// A long drawing says little at first sight, so a large model opens on its costliest kernels.
const MOST_DRAWN_AT_FIRST = 40;
if (words.size > MOST_DRAWN_AT_FIRST) {
  const headings = all("th");
  sortBy(headings.find((x) => x.textContent === "Time") ?? headings.find((x) => x.textContent === "Moved"));
  select(document.querySelector("tbody tr").dataset.kernel);
  show("table");
} else if (items.length) {
  select(items[0].dataset.kernel);
}
