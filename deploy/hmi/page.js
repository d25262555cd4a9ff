// The live page: polls the status twice per second and sends commands.
"use strict";

const getElement = (id) => document.getElementById(id);
const formatTime = (seconds) => new Date(seconds * 1000).toLocaleTimeString([], { hourCycle: "h23" });
const buildRow = (style, ...cells) =>
  createElement("tr", { class: style }, ...cells.map((cell) => createElement("td", {}, cell)));
const formatPercent = (fraction) => `${+(100 * fraction).toFixed(1)}`;
let displayedStatus = null;

// Remove the token from the address bar, so that no bookmark or screenshot contains it.
function storeToken() {
  if (location.hash) sessionStorage.setItem("token", location.hash.slice(1));
  history.replaceState(null, "", location.pathname);
  getElement("commands").disabled = !sessionStorage.getItem("token");
  showReply(
    getElement("commands").disabled
      ? "View only. For a link that can give commands, run: bumpless control link"
      : "",
  );
}

function showReply(text, style = "") {
  getElement("reply").textContent = text;
  getElement("reply").className = style;
}

async function sendCommand(text, confirmation) {
  try {
    const headers = { Authorization: `Bearer ${sessionStorage.getItem("token")}` };
    const response = await fetch(confirmation ? `command?${new URLSearchParams(confirmation)}` : "command", {
      method: "POST",
      headers,
      body: text,
    });
    const { message } = await response.json();
    showReply(
      `${formatTime(Date.now() / 1000)} ${response.ok ? "" : "Not done: "}${message}`,
      response.ok ? "" : "warning",
    );
  } catch {
    showReply("The command may not have reached the loop.", "danger");
  }
}

function buildGauge({ value, operate, trip }) {
  const [low, high] = trip ?? operate,
    [from, to] = operate ?? trip;
  const scaleX = (position) => 2 + 106 * Math.min(Math.max((position - low) / (high - low), 0), 1);
  const buildBar = (style, left, right, y) =>
    createElement("rect", { class: style, x: left, width: right - left, y, height: 14 - 2 * y });
  const needle = value === null ? [] : [buildBar("needle", scaleX(value) - 1.5, scaleX(value) + 1.5, 0)];
  return createElement(
    "svg",
    { class: "gauge" },
    buildBar("outer", 2, 108, 2),
    buildBar("inner", scaleX(from), scaleX(to), 3),
    ...needle,
  );
}

function buildLimitRow(signal) {
  const style =
    signal.to_trip < 0 ? "danger" : signal.to_operate < 0 || signal.value === null ? "warning" : "";
  const formatDistance = (limit) =>
    signal[limit] ? formatQuantity(signal[`to_${limit}`], signal.unit) : "none";
  return buildRow(style, signal.name, buildGauge(signal), formatDistance("operate"), formatDistance("trip"));
}

function buildSetpointRow({ name, unit, read, in_use, range }) {
  const style = read === null || read !== in_use ? "warning" : "";
  const allowed = range.map((end) => +end.toPrecision(4)).join(" to ");
  return buildRow(
    style,
    unit ? `${name}, ${unit}` : name,
    in_use === null ? "none" : formatQuantity(in_use, ""),
    formatQuantity(read, ""),
    allowed,
  );
}

function buildTimingRows({ timing, skipped_cycles, unrecorded_cycles }) {
  const formatMs = (seconds) => `${+(1000 * seconds).toPrecision(3)} ms`;
  return [
    buildRow(
      "",
      timing.speed === 1 ? "Period" : `Period, on a twin at ${timing.speed} times real time`,
      formatMs(timing.period_s),
    ),
    buildRow(
      timing.longest_s > timing.period_s ? "warning" : "",
      "Cycle: median, longest",
      `${formatMs(timing.median_s)}, ${formatMs(timing.longest_s)}`,
    ),
    buildRow("", "Latest start", formatMs(timing.latest_wake_s)),
    buildRow(
      unrecorded_cycles ? "warning" : "",
      "Cycles skipped, unrecorded",
      `${skipped_cycles}, ${unrecorded_cycles}`,
    ),
  ];
}

function renderStatus(status) {
  const fillTable = (id, rows, emptyText) =>
    getElement(id).replaceChildren(...(rows.length ? rows : [buildRow("dim", emptyText)]));
  document.title = `${status.state.toUpperCase()}: ${status.policy}`;
  getElement("state").textContent = getElement("state").className = status.state;
  getElement("why").textContent = status.why && `${status.why}.`;
  getElement("meaning").textContent = [status.meaning, ...status.waiting].join(" ");
  getElement("policy-info").textContent =
    `Policy ${status.policy} · authority ${formatPercent(status.authority)}% · wiring ${status.wiring}`;
  getElement("engage").disabled = !["shadow", "fallback"].includes(status.state);
  getElement("disengage").disabled =
    ["shadow", "tripped"].includes(status.state) && !status.pending.includes("engage");
  getElement("reset").disabled = status.state !== "tripped";
  if (status.authority_asked !== displayedStatus?.authority_asked)
    getElement("authority").value = formatPercent(status.authority_asked);
  if (displayedStatus && status.state !== displayedStatus.state && !getElement("commands").disabled)
    showReply("");
  if (displayedStatus && status.lapsed > displayedStatus.lapsed) showReply(status.refusals.at(-1), "warning");
  const alarms = [...status.alarms].sort((a, b) => b.active - a.active || b.last - a.last);
  fillTable(
    "alarms",
    alarms.map((alarm) =>
      buildRow(
        alarm.active ? "warning" : "dim",
        formatTime(alarm.since),
        alarm.text,
        alarm.active ? "now" : "over",
      ),
    ),
    "None",
  );
  fillTable("setpoints", status.setpoints.map(buildSetpointRow), "None");
  fillTable(
    "limits",
    status.signals.filter((signal) => signal.operate || signal.trip).map(buildLimitRow),
    "None are set",
  );
  fillTable("timing", buildTimingRows(status));
  fillTable(
    "log",
    status.messages.map(([time, text]) => buildRow("", formatTime(time), text)).reverse(),
    "Empty",
  );
  displayedStatus = status;
}

async function refreshPage() {
  let isStale = true;
  try {
    const [status, trends] = await Promise.all(
      ["status", "trends"].map(async (path) => {
        const response = await fetch(path, { signal: AbortSignal.timeout(3000) });
        if (!response.ok) throw new Error(response.statusText);
        return response.json();
      }),
    );
    renderStatus(status);
    drawTrends(getElement("trends"), trends, "plant time before now, s", true);
    isStale = status.stale;
  } catch (error) {
    console.warn(error);
  }
  getElement("lost").hidden = !isStale;
  document.body.classList.toggle("stale", isStale);
  setTimeout(refreshPage, 500);
}

// The confirmation carries the policy and authority that the dialog showed.
// The loop refuses it if either has changed since.
getElement("engage").onclick = () => {
  const { policy_asked, policy_asked_sha256: policy, authority_asked: authority, wiring } = displayedStatus;
  getElement("question").textContent =
    `Give control of the plant to ${policy_asked}, with ${formatPercent(authority)}% authority? Wiring ${wiring}.`;
  getElement("yes").onclick = () => sendCommand("engage", { policy, authority });
  getElement("confirm").showModal();
};
getElement("disengage").onclick = () => sendCommand("disengage");
getElement("reset").onclick = () => sendCommand("reset");
getElement("authority-form").onsubmit = (event) => {
  event.preventDefault();
  sendCommand(`authority ${getElement("authority").value}%`);
};
window.onhashchange = storeToken;
storeToken();
refreshPage();
