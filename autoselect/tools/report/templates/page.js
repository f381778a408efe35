"use strict";
// Everything from a decision enters the page as a text node, never as markup.
const PAGE_ROWS = 200;
const rows = [...document.querySelectorAll("details")];
const filters = document.getElementById("filters");
const more = document.getElementById("more");
// The parser gives an svg element its namespace, so none has to be spelled out here.
const SVG = new DOMParser().parseFromString("<svg>", "text/html").body.firstChild.namespaceURI;
let limit = PAGE_ROWS;

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) => fill(document.createElementNS(SVG, tag), attributes, children);
const label = (x, y, text, anchor = "start") => svg("text", { x, y, "text-anchor": anchor }, text);
const line = (x1, y1, x2, y2, kind = "") => svg("line", { x1, y1, x2, y2, class: kind });
const figure = (value) => String(Number(value.toPrecision(3)));
const clipped = (name) => (name.length > 26 ? name.slice(0, 25) + "\u2026" : name);

function timeChart(timed, colour) {
  const spread = (c) => c.spread_us || [c.time_us, c.time_us];
  const longest = Math.max(...timed.map((c) => spread(c)[1]));
  const x = (time) => 160 + (250 * time) / longest;
  const marks = timed.flatMap((c, k) => {
    const y = 20 * k + 10;
    const [low, high] = spread(c).map(x);
    return [
      svg("g", {}, svg("title", {}, c.name), label(154, y + 4, clipped(c.name), "end")),
      svg("rect", { x: 160, y: y - 6, width: x(c.time_us) - 160, height: 12, class: colour(c) }),
      line(low, y, high, y), line(low, y - 4, low, y + 4), line(high, y - 4, high, y + 4),
      label(high + 6, y + 4, figure(c.time_us) + " \u00b5s"),
    ];
  });
  return svg("svg", { viewBox: `0 0 480 ${20 * timed.length}`, role: "img", "aria-label": "times" }, ...marks);
}

function errorChart(timed, incumbent, colour) {
  const points = timed.filter((c) => c.error !== null);
  const speed = (c) => (incumbent.time_us || timed[0].time_us) / c.time_us;
  const fastest = Math.max(1, ...points.map(speed));
  const x = (error) => 44 + 100 * (Math.log10(Math.min(Math.max(error, 1e-3), 5)) + 3);
  const y = (value) => 120 - (105 * value) / fastest;
  const marks = [
    line(44, 120, 440, 120, "axis"), line(44, 8, 44, 120, "axis"), line(x(1), 8, x(1), 120, "limit"),
    label(x(1) + 5, 114, "tolerance"), label(38, 124, "0", "end"), label(38, 19, figure(fastest) + "x", "end"),
    ...[[1e-3, "\u22640.001"], [0.01, "0.01"], [0.1, "0.1"], [1, "1"]].map(([e, text]) => label(x(e), 135, text, "middle")),
  ];
  for (const c of points) {
    const note = svg("title", {}, `${c.name}: ${figure(speed(c))}x, error ${c.error}`);
    marks.push(svg("circle", { cx: x(c.error), cy: y(speed(c)), r: 4.5, class: colour(c) }, note));
    const [shift, anchor] = c.error > 0.05 ? [-8, "end"] : [8, "start"]; // Clear of the tolerance line.
    if (colour(c) !== "slower") marks.push(label(x(c.error) + shift, y(speed(c)) + 4, clipped(c.name), anchor));
  }
  return svg("svg", { viewBox: "0 0 480 140", role: "img", "aria-label": "speed against error" }, ...marks);
}

function table(title, headings, candidates, cells) {
  if (!candidates.length) return [];
  const body = candidates.map((c) => html("tr", { class: c.status }, ...cells(c).map((v) => html("td", {}, v ?? ""))));
  return [html("h2", {}, title), html("table", {}, html("tr", {}, ...headings.map((h) => html("th", {}, h))), ...body)];
}

function describe(d) {
  const incumbent = d.candidates[0];
  const colour = (c) => (c.name === incumbent.name ? "incumbent" : c.status === "won" ? "won" : "slower");
  const timed = d.candidates.filter((c) => c.time_us).sort((a, b) => a.time_us - b.time_us);
  const parts = [];
  if (d.formula) parts.push(html("h2", {}, "Winning formula" + (d.settings && ` (${d.settings})`)), html("pre", {}, d.formula));
  if (d.patch) parts.push(html("h2", {}, "As a patch"), html("pre", {}, d.patch));
  if (timed.length) {
    parts.push(html("div", { class: "charts" },
      html("div", {}, html("h2", {}, "Time per eager call: median and quartiles"), timeChart(timed, colour)),
      html("div", {}, html("h2", {}, "Speed-up against worst error, as a fraction of the tolerance"), errorChart(timed, incumbent, colour))));
  }
  const onDevice = d.candidates.filter((c) => c.device_time_us)
    .map((c) => ({ ...c, time_us: c.device_time_us, spread_us: null })).sort((a, b) => a.time_us - b.time_us);
  if (onDevice.length) {
    parts.push(html("div", { class: "charts" },
      html("div", {}, html("h2", {}, "Time on the device alone, with a cold cache"), timeChart(onDevice, colour))));
  }
  const shown = d.candidates.filter((c) => c.example);
  parts.push(
    ...table("Invented forms", ["candidate", "origin", "status", "formula"], d.candidates.filter((c) => c.formula), (c) => [c.name, c.origin, c.status, c.formula]),
    ...table("Rejected", ["candidate", "input", "result", "expected"], shown, (c) => [c.name, c.example.input, c.example.result, c.example.expected]),
    ...table("Other notes", ["candidate", "status", "reason"], d.candidates.filter((c) => c.reason && !c.example), (c) => [c.name, c.status, c.reason]),
    ...table("Published gains, not measured here", ["candidate", "claim"], d.candidates.filter((c) => c.published_gain), (c) => [c.name, c.published_gain]),
    html("h2", {}, "Applies to"),
    html("p", { class: "quiet" }, `${d.location ? d.location + "; " : ""}size ${d.size}; tolerance ${d.tolerance}; tuned ${d.tuned_at}; ${d.toolchain}`));
  return html("section", {}, ...parts);
}

function draw(row) {
  if (row.open && !row.querySelector("section")) row.append(describe(JSON.parse(row.querySelector("script").textContent)));
}

function applyFilters() {
  const wanted = [...new FormData(filters)].filter(([, value]) => value);
  let matches = 0;
  for (const row of rows) {
    row.hidden = !(wanted.every(([field, value]) => row.dataset[field] === value) && ++matches <= limit);
  }
  more.hidden = matches <= limit;
  document.getElementById("count").textContent = `showing ${Math.min(matches, limit)} of ${matches}, largest gain first`;
}

document.addEventListener("toggle", (event) => draw(event.target), true);
filters.addEventListener("change", () => { limit = PAGE_ROWS; applyFilters(); });
more.addEventListener("click", () => { limit *= 3; applyFilters(); });
applyFilters();
rows[0].open = true;
draw(rows[0]);
