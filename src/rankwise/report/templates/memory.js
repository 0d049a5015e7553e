// Without this script every peak's table is shown, and a peak is a plain link to its own.
document.body.classList.add("scripted");

for (const device of document.querySelectorAll(".device")) {
  const peaks = [...device.querySelectorAll("a.peak")];
  const choose = (peak) => {
    for (const chosen of device.querySelectorAll(".chosen")) chosen.classList.remove("chosen");
    peak.classList.add("chosen");
    document.getElementById(peak.getAttribute("href").slice(1)).classList.add("chosen");
  };
  device.querySelector("svg")?.addEventListener("click", (event) => {
    event.preventDefault();
    const distance = (peak) => Math.abs(peak.getBoundingClientRect().x - event.clientX);
    choose(event.target.closest("a.peak") ?? peaks.reduce((a, b) => (distance(b) < distance(a) ? b : a)));
  });
}
