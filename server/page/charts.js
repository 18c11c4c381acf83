// The charts and the header, drawn from /metrics and /health once a second.

const POLL_MS = 1000;
const TIMEOUT_MS = 5000;
const WINDOW_MS = 120_000;
const SPAN = 5; // the polls over which a rate or a mean is taken

// A series is a function of a scrape and an earlier one. NaN leaves a gap.
const gauge = (name) => (now) => now[name];
const percent = (part, whole) => (now) => (100 * now[part]) / now[whole];
// A counter that has fallen belongs to a daemon that has restarted.
const increase = (name, now, before) => (now[name] >= before[name] ? now[name] - before[name] : NaN);
const rate = (name) => (now, before) => (1000 * increase(name, now, before)) / (now.time - before.time);
const meanMs = (name) => (now, before) =>
  (1000 * increase(`${name}_sum`, now, before)) / increase(`${name}_count`, now, before);

const CHARTS = [
  {
    title: "Throughput",
    unit: "/s",
    series: { "output tokens": rate("vllm:generation_tokens_total"), prompt: rate("vllm:prompt_tokens_total") },
  },
  {
    title: "Mean latency",
    unit: " ms",
    series: {
      "first token": meanMs("vllm:time_to_first_token_seconds"),
      "next tokens": meanMs("vllm:inter_token_latency_seconds"),
    },
  },
  {
    title: "Requests",
    unit: "",
    series: { running: gauge("vllm:num_requests_running"), waiting: gauge("vllm:num_requests_waiting") },
  },
  {
    title: "Pools",
    unit: "%",
    top: 100,
    series: {
      "KV pages": percent("deltad:kv_pages_used", "deltad:kv_pages"),
      "state slots": percent("deltad:state_slots_used", "deltad:state_slots"),
    },
  },
];

const scrapes = [];
const template = document.getElementById("chart").content.firstElementChild;
const figures = CHARTS.map(() => document.getElementById("charts").appendChild(template.cloneNode(true)));

const format = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });

// The least of 1, 2, 5, 10, 20 and so on that holds every value.
function scaleFor(values) {
  const most = Math.max(1, ...values.filter(Number.isFinite));
  const decade = 10 ** Math.floor(Math.log10(most));
  return decade * [1, 2, 5, 10].find((digit) => digit * decade >= most);
}

// A value with no neighbour shows as a dot.
function pathThrough(values, top) {
  const steps = values.map((value, index) => {
    if (!Number.isFinite(value)) return "";
    const point = `${1 - (scrapes.at(-1).time - scrapes[index].time) / WINDOW_MS} ${1 - value / top}`;
    return Number.isFinite(values[index - 1]) ? `L${point}` : `M${point}h0`;
  });
  return steps.join("");
}

function draw({ title, unit, top, series }, figure) {
  const valuesOf = (read) => scrapes.map((now, index) => read(now, scrapes[Math.max(0, index - SPAN)]));
  const lines = Object.values(series).map(valuesOf);
  top ??= scaleFor(lines.flat());
  figure.querySelector("h2").textContent = title;
  figure.querySelector(".scale").textContent = `0 to ${format(top)}${unit}`;
  Object.keys(series).forEach((name, index) => {
    const latest = lines[index].at(-1);
    const reading = Number.isFinite(latest) ? format(latest) + unit : "–";
    figure.querySelector("svg").children[index].setAttribute("d", pathThrough(lines[index], top));
    figure.querySelector(".legend").children[index].textContent = `${name} ${reading}`;
  });
}

function get(path) {
  return fetch(path, { signal: AbortSignal.timeout(TIMEOUT_MS) });
}

// Every metric that is charted has a single sample.
async function scrape() {
  const text = await (await get("metrics")).text();
  const name = /model_name="((?:[^"\\]|\\.)*)"/.exec(text)[1];
  const model = document.getElementById("model");
  const shown = name.replace(/\\(.)/g, "$1");
  if (model.textContent !== shown) model.textContent = shown;
  const samples = [...text.matchAll(/^([\w:]+)\{.*\} (\S+)$/gm)];
  return Object.fromEntries(samples.map(([, metric, value]) => [metric, Number(value)]));
}

async function health() {
  const response = await get("health");
  return response.ok ? "ready" : (await response.json()).error.message;
}

async function poll() {
  const [samples, state] = await Promise.all([scrape().catch(() => ({})), health().catch(() => "unreachable")]);
  const status = document.getElementById("status");
  if (status.textContent !== state) status.textContent = state;
  status.classList.toggle("ready", state === "ready");

  const time = performance.now();
  scrapes.push({ ...samples, time });
  while (scrapes[0].time < time - WINDOW_MS) scrapes.shift();
  CHARTS.forEach((chart, index) => draw(chart, figures[index]));
  setTimeout(poll, POLL_MS);
}

poll();
