const tables = [...document.querySelectorAll("details")];
const filter = document.querySelector("#filter");

function applyFilter() {
  const text = filter.value.trim().toLowerCase();
  for (const table of tables) {
    table.hidden = !table.querySelector(".name").textContent.toLowerCase().includes(text);
  }
  document.querySelector("#no-match").hidden = tables.some((table) => !table.hidden);
}

filter?.addEventListener("input", applyFilter);
for (const link of document.querySelectorAll("a[href^='#']")) {
  link.addEventListener("click", () => {
    Object.assign(document.querySelector(link.hash), { hidden: false, open: true });
  });
}
