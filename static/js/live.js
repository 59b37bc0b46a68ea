// Keeps #live current. The socket says what changed; the page refetches it, and also does so on
// a timer and on reconnecting, because a message can be lost.
import { paced } from "./paced.js";

const SILENCE_MS = 12_000;
const REFETCH_MS = 10_000;

const region = document.getElementById("live");
const indicator = document.getElementById("connection");
const trouble = document.getElementById("trouble");

export const updates = new EventTarget();

let socket = null;
let connectedAt = 0;
let heardAt = Date.now();
let live = false;

function rowsInUse() {
  if (!region.querySelector("tbody:hover, tbody:focus-within")) return "";
  return [...region.querySelectorAll("[data-row]")].map((row) => row.dataset.row).join(",");
}

const refetch = paced(async () => {
  const headers = { "Muster-Rows": rowsInUse() };
  await htmx.ajax("GET", location.href, { target: region, swap: "innerMorph", headers });
  updates.dispatchEvent(new Event("page"));
}, 200);

function catchUp() {
  refetch();
  updates.dispatchEvent(new Event("log"));
}

function showConnection() {
  const seconds = Math.round((Date.now() - heardAt) / 1000);
  const age = seconds < 120 ? `${seconds} s` : `${Math.round(seconds / 60)} min`;
  const text = live ? "Live" : `Reconnecting, last update ${age} ago`;
  if (indicator.textContent !== text) indicator.textContent = text;
  indicator.dataset.live = live;
}

function disconnect() {
  if (socket) {
    socket.onmessage = socket.onclose = null;
    socket.close();
  }
  socket = null;
  live = false;
  showConnection();
}

function connect() {
  connectedAt = Date.now();
  socket = new WebSocket(location.origin.replace(/^http/, "ws") + region.dataset.socket);
  socket.onclose = disconnect;
  socket.onmessage = (event) => {
    const message = JSON.parse(event.data);
    heardAt = Date.now();
    if (!live) catchUp();
    live = true;
    showConnection();
    if (message.changed?.includes("page")) refetch();
    if (message.changed?.includes("log")) updates.dispatchEvent(new Event("log"));
    if ("trouble" in message) {
      trouble.textContent = message.trouble;
      trouble.hidden = !message.trouble;
    }
  };
}

setInterval(() => {
  // After a laptop's sleep the socket looks open and is not, so silence counts as a close.
  if (socket && Date.now() - Math.max(heardAt, connectedAt) > SILENCE_MS) disconnect();
  if (!live) showConnection();
  if (!socket) connect();
}, 1000);
setInterval(() => document.hidden || catchUp(), REFETCH_MS);
document.addEventListener("visibilitychange", () => document.hidden || catchUp());

region.addEventListener("htmx:response:error", (event) => {
  if (event.detail.ctx.response.status === 401) location.reload();
});
if (region.dataset.socket === "/ws/jobs/") region.addEventListener("pointerleave", refetch);

connect();
