const tables = [...document.querySelectorAll(".tables details")];
const filter = document.querySelector("#filter");

function applyFilter(text) {
  if (filter === null) return;
  filter.value = text;
  const wanted = text.trim().toLowerCase();
  for (const table of tables) {
    table.hidden = !table.querySelector(".name").textContent.toLowerCase().includes(wanted);
  }
  document.querySelector("#no-match").hidden = tables.some((table) => !table.hidden);
}

function unfold(hash) {
  tables.find((table) => `#${table.id}` === hash)?.setAttribute("open", "");
}

// The text is kept in the history, so Back brings the box and the list back together.
filter?.addEventListener("input", () => {
  applyFilter(filter.value);
  history.replaceState(filter.value, "");
});
for (const event of ["pageshow", "popstate"]) {
  addEventListener(event, () => applyFilter(history.state ?? ""));
}

for (const link of document.querySelectorAll("a[href^='#']")) {
  link.addEventListener("click", () => {
    applyFilter("");
    unfold(link.hash);
  });
}
unfold(location.hash);
