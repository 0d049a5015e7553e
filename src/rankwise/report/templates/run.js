"use strict";

function openLinkedTest(anchor) {
  const test = document.getElementById(anchor.slice(1));
  if (test) test.open = true;
}

function filterTests() {
  const words = document.getElementById("search").value.toLowerCase().split(/\s+/);
  const status = document.getElementById("status").value;
  const rows = [...document.querySelectorAll("#tests tbody tr")];
  for (const row of rows) {
    const name = row.cells[0].textContent.toLowerCase();
    const hasStatus = !status || row.querySelector(`.${status}`);
    row.hidden = !(hasStatus && words.every((word) => name.includes(word)));
  }
  document.getElementById("nothing").hidden = rows.some((row) => !row.hidden);
}

document.addEventListener("input", filterTests);
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (link) openLinkedTest(link.hash);
});
openLinkedTest(location.hash);
