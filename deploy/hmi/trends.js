// Draws the `Trends` of trend_data.py. Text is inserted only as text nodes, never parsed as HTML.
"use strict";

function createElement(tag, attributes = {}, ...children) {
  const isSvg = ["svg", "path", "rect", "text"].includes(tag);
  const element = isSvg
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.append(...children);
  return element;
}

function formatQuantity(value, unit) {
  if (value === null) return "bad";
  return `${Math.abs(value) < 1000 ? value.toPrecision(Math.abs(value) < 1 ? 3 : 4) : value.toFixed(0)} ${unit}`.trim();
}

function computeTicks(low, high) {
  const minStep = (high - low) / 7,
    power = 10 ** Math.floor(Math.log10(minStep));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= minStep),
    ticks = [];
  for (let n = Math.ceil(low / step); n * step <= high && ticks.length < 12; n++)
    ticks.push(+(n * step).toPrecision(10));
  return ticks;
}

function computeExtent(chart) {
  const values = chart.lines.flatMap((line) => line.values).filter((value) => value !== null);
  if (!values.length) return [0, 1];
  const low = Math.min(...values),
    high = Math.max(...values),
    centre = (low + high) / 2;
  const halfSpan = Math.max(0.6 * (high - low), chart.min_span / 2, Math.abs(centre) / 100) || 1;
  return [centre - halfSpan, centre + halfSpan];
}

function buildStateBands(trends, scaleX, top, height) {
  const bands = [],
    last = trends.time.length - 1;
  for (let from = 0, to = 1; from <= last; to++) {
    if (trends.states[to] === trends.states[from]) continue;
    const state = trends.states[from],
      left = scaleX(trends.time[from]);
    const width = Math.max(scaleX(trends.time[Math.min(to, last)]) - left, 1);
    bands.push(createElement("rect", { class: state, x: left, y: top, width, height }));
    if (width > 8 * state.length) bands.push(createElement("text", { x: left + 3, y: top + 12 }, state));
    from = to;
  }
  return bands;
}

function buildPlot(trends, chart, axisLabel) {
  const [width, height, left, right, top, bottom] = [440, 250, 62, 430, 8, 210];
  const end = trends.time.at(-1),
    start = Math.min(trends.time[0], end - 1e-3),
    [low, high] = computeExtent(chart);
  const scaleX = (time) => +(left + ((right - left) * (time - start)) / (end - start)).toFixed(1);
  const scaleY = (value) => +(bottom - ((bottom - top) * (value - low)) / (high - low)).toFixed(1);
  const buildPath = (style, d) => createElement("path", { class: style, d });
  const buildText = (transform, anchor, text) =>
    createElement("text", { transform, "text-anchor": anchor }, text);
  const parts = buildStateBands(trends, scaleX, top, bottom - top);
  for (const value of computeTicks(low, high)) {
    parts.push(
      buildPath("grid", `M${left} ${scaleY(value)}H${right}`),
      buildText(`translate(${left - 5} ${scaleY(value) + 4})`, "end", value),
    );
  }
  for (const time of computeTicks(start, end)) {
    parts.push(
      buildPath("grid", `M${scaleX(time)} ${top}V${bottom}`),
      buildText(`translate(${scaleX(time)} ${bottom + 15})`, "middle", time),
    );
  }
  for (const { label, value } of chart.limits.filter((limit) => limit.value > low && limit.value < high)) {
    parts.push(
      buildPath("limit", `M${left} ${scaleY(value)}H${right}`),
      buildText(`translate(${left + 3} ${scaleY(value) - 3})`, "start", `${label} limit`),
    );
  }
  for (const { style, values } of [...chart.lines].reverse()) {
    const formatPoint = (value, i) =>
      `${(values[i - 1] ?? null) === null ? "M" : "L"}${scaleX(trends.time[i])} ${scaleY(value)}h0`;
    parts.push(
      buildPath(style, values.map((value, i) => (value === null ? "" : formatPoint(value, i))).join("")),
    );
  }
  parts.push(buildText(`translate(${(left + right) / 2} ${height - 6})`, "middle", axisLabel));
  parts.push(
    buildText(
      `translate(12 ${(top + bottom) / 2}) rotate(-90)`,
      "middle",
      chart.unit ? `${chart.name}, ${chart.unit}` : chart.name,
    ),
  );
  return createElement(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": chart.name },
    ...parts,
  );
}

function drawTrends(container, trends, axisLabel, isLive) {
  const buildLegendEntry = (chart, { label, style, values }) => {
    const sample = createElement("svg", {}, createElement("path", { class: style, d: "M0 5H22" })),
      latest = values.at(-1);
    const attributes = isLive && latest === null ? { class: "warning" } : {};
    return createElement(
      "span",
      attributes,
      sample,
      isLive ? `${label} ${formatQuantity(latest, chart.unit)}` : label,
    );
  };
  container.replaceChildren(
    ...trends.charts.map((chart) => {
      const caption = createElement(
        "figcaption",
        {},
        createElement("b", {}, chart.name),
        ...chart.lines.map((line) => buildLegendEntry(chart, line)),
      );
      return createElement("figure", {}, caption, buildPlot(trends, chart, axisLabel));
    }),
  );
}
