// The picture of where the loaded model is, and of what limits its speed.

import { $, element, fromTemplate, setShare, setText } from "./dom.js";
import { count, counted, joined, percents, size, sum } from "./format.js";
import { current } from "./library.js";
import { addView } from "./render.js";
import { modelOf, shortName } from "./request.js";
import { server } from "./server.js";

const TIER_NAMES = { gpu: "GPU", cpu: "RAM", disk: "Disk" };
const NUM_RATES = 60;

let shownStatus = null;
let lastReading = null;
let readRates = [];

addView(() => {
  const { status } = server;
  const isLoaded = status?.state === "ready";
  const isOtherModel = isLoaded && status.model !== modelOf(current);
  $("#placement").hidden = !isLoaded;
  $("#glance").hidden = !isLoaded || isOtherModel; // It stands under the name of the chat's model.
  const preface = isOtherModel ? `This shows ${shortName(status.model)}, which is loaded now. ` : "";
  setText($("#limit"), isLoaded ? preface + describeLimit(status) : describeAbsence(status));
  if (!isLoaded) lastReading = null;
  if (isLoaded && status !== shownStatus) {
    drawTiers(status);
    drawReads(status);
    drawActivity(status);
  }
  shownStatus = status;
});

function describeAbsence(status) {
  if (server.link === "locked") return "Enter the API key to see this.";
  if (!status) return "This is known only while the server answers.";
  if (status.state === "loading") return `${status.model} is being loaded.`;
  return "No model is in memory. The next message loads one.";
}

function describeLimit({ limit, tiers }) {
  const streams = tiers.disk?.weight_bytes > 0;
  const causes = {
    disk: `the disk, from which each token reads ${streams ? "weights" : "the KV cache"}`,
    bus: "the bus, over which each token sends the GPU what does not fit there",
    gpu: "the GPU",
    cpu: streams ? "the CPU, which the disk keeps up with" : "the CPU and the bandwidth of its RAM",
  };
  return `The predicted limit on speed is ${causes[limit]}.`;
}

function drawTiers({ model, tiers }) {
  const present = Object.keys(TIER_NAMES).filter((name) => name in tiers);
  const weights = present.map((name) => tiers[name].weight_bytes);
  const total = sum(weights);
  const shares = Object.fromEntries(percents(weights).map((share, index) => [present[index], share]));
  const scale = Math.max(total, ...present.map((name) => tiers[name].weight_bytes + tiers[name].cache_bytes));
  $("#tiers").replaceChildren(...present.map((name) => tierRow(name, tiers[name], shares[name], scale)));
  setText($("#scale"), `Shares are of the ${size(total)} of weights in ${shortName(model)}.`);

  const used = present.filter((name) => tiers[name].weight_bytes);
  const labels = used.map((name) => ofTier("span", name, `${TIER_NAMES[name]} ${shares[name]}`));
  $("#glance .legend").replaceChildren(...labels);
  const parts = used.map((name) => ofTier("i", name));
  used.forEach((name, index) => setShare(parts[index], tiers[name].weight_bytes, total));
  $("#glance .bar").replaceChildren(...parts);
}

const ofTier = (tag, name, ...children) => element(tag, { className: name }, ...children);

function tierRow(name, { budget_bytes, weight_bytes, cache_bytes }, share, scale) {
  const row = fromTemplate("tier");
  row.className = name;
  $("h3", row).textContent = TIER_NAMES[name];
  $(".share", row).textContent = joined(share, weight_bytes && size(weight_bytes));
  setShare($(".weights", row), weight_bytes, scale);
  setShare($(".cache", row), cache_bytes, scale);
  $(".cache-size", row).textContent = cache_bytes ? `KV cache ${size(cache_bytes)}` : "";
  $(".budget", row).textContent = budget_bytes ? `Budget ${size(budget_bytes)}` : "";
  return row;
}

function drawReads({ model, read_bytes }) {
  const seconds = performance.now() / 1000;
  const continues = lastReading?.model === model && read_bytes >= lastReading.read_bytes;
  const rate = continues ? (read_bytes - lastReading.read_bytes) / (seconds - lastReading.seconds) : 0;
  readRates = [...(continues ? readRates.slice(1) : Array(NUM_RATES - 1).fill(0)), rate];
  lastReading = { model, read_bytes, seconds };
  const peak = Math.max(...readRates, 1);
  const points = readRates.map((each, index) => `${index},${1 - each / peak}`);
  $("#read-history").setAttribute("points", `0,1 ${points.join(" ")} ${NUM_RATES - 1},1`);
  setText($("#read-rate"), `${size(rate)}/s`);
}

function drawActivity({ running, waiting, prefixes, context }) {
  const work = running || waiting ? `${running} running, ${waiting} waiting` : "Idle";
  const cached = counted(prefixes, "cached prefix", "cached prefixes");
  setText($("#activity"), `${joined(work, cached)}\nContext of ${count(context)} tokens`);
}
