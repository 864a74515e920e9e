// @ts-check
/// <reference lib="dom" />
// Polls for the view that the address names, and posts a person's answers and actions.
// The server keeps no state for a tab, so after any break the next request is enough to recover.
import { fieldsIn, read } from "./answers.js";
import { patchChildren } from "./tree.js";

const RETRY_MS = 1000;
const PATIENCE_MS = 60_000;
// A question may appear or move just before a click that was meant for another, so such a click is ignored.
const SETTLING_MS = 700;
// The token is not kept in a cookie, which the browser would also send to every other port of this host.
const TOKEN = `flowcage token ${location.pathname}`;

const find = (/** @type {string} */ selector) => /** @type {HTMLElement} */ (document.querySelector(selector));
const main = find("main");
let shown = { route: "", etag: "", seconds: 1 };
let polling = new AbortController();

function route() {
  return /^#\/[\w/]*(\?[\w=&.-]*)?$/.test(location.hash) ? location.hash.slice(1) : "/";
}

/**
 * @param {string} path
 * @param {RequestInit} options
 */
function request(path, options) {
  const token = localStorage.getItem(TOKEN), headers = new Headers(options.headers);
  if (token) headers.set("authorization", `Bearer ${token}`);
  return fetch(path, { ...options, headers });
}

/** @param {Response} response */
async function complaint(response) {
  const body = await response.json().catch(() => ({}));
  return String(body.message ?? `the server answered ${response.status}`);
}

async function poll() {
  polling.abort();
  const { signal } = polling = new AbortController();
  while (!signal.aborted && !document.hidden) {
    const began = performance.now();
    let pause = RETRY_MS;
    try {
      if (!await refresh(AbortSignal.any([signal, AbortSignal.timeout(PATIENCE_MS)]))) return;
      // Once a run has been read, the server works for this tab at most a fifth of the time.
      pause = shown.seconds && Math.max(1000 * shown.seconds, Math.min(4 * (performance.now() - began), PATIENCE_MS));
    } catch {
      if (!signal.aborted) say("#connection", "No answer from the server, so this may be out of date. Trying again.");
    }
    await new Promise((resolve) => setTimeout(resolve, pause));
  }
}

/**
 * Gives false if there is no use in asking again without another token.
 * @param {AbortSignal} signal
 */
async function refresh(signal) {
  const wanted = route();
  const headers = { "if-none-match": wanted === shown.route ? shown.etag : "" };
  const response = await request(`view${wanted}`, { headers, signal });
  if (response.status >= 500) {
    say("#connection", `${await complaint(response)}. Trying again.`);
    shown.seconds = RETRY_MS / 1000;
    return true;
  }
  const isLocked = response.status === 401;
  find("#sign-in").hidden = !isLocked;
  find("#sign-out").hidden = isLocked || !localStorage.getItem(TOKEN);
  say("#connection", isLocked && localStorage.getItem(TOKEN) ? "The server does not take that token." : "");
  if (response.status === 304) return true;
  const view = response.ok ? await response.json() : deadEnd(isLocked ? "" : await complaint(response));
  signal.throwIfAborted();
  show(view.tree, wanted.split("?")[0] !== shown.route.split("?")[0]);
  document.title = `${view.title} · flowcage`;
  shown = { route: wanted, etag: response.headers.get("etag") ?? "", seconds: view.seconds };
  if (isLocked) find("#sign-in input").focus();
  return !isLocked;
}

/** @param {string} message */
function deadEnd(message) {
  const content = [["nav", { class: "trail" }, [["a", { href: "#/" }, ["Runs"]]]], ["p", { class: "card empty" }, [
    message,
  ]]];
  return { title: message ? "Not here" : "Token", seconds: 2, tree: ["main", {}, message ? content : []] };
}

/**
 * @param {import("./tree.js").Tree} tree
 * @param {boolean} isAnother
 */
function show([, attributes, children], isAnother) {
  const root = document.documentElement, focused = document.activeElement;
  const wasAtTheEnd = scrollY > 0 && scrollY + innerHeight >= root.scrollHeight - 40;
  const places = new Map(approvals().map((button) => [button, button.getBoundingClientRect().top]));
  const log = main.querySelector(".rest .lines");
  const followsTheLog = !log || log.scrollTop + log.clientHeight >= log.scrollHeight - 8;
  if (isAnother) main.replaceChildren();
  patchChildren(main, children);
  if (followsTheLog) main.querySelector(".rest .lines")?.scrollTo(0, 1e7);
  if (isAnother) {
    scrollTo(0, 0);
    main.focus({ preventScroll: true });
  } else {
    // A row that has moved has lost the focus.
    if (focused instanceof HTMLElement && focused !== document.activeElement) focused.focus({ preventScroll: true });
    if (wasAtTheEnd && "data-grows" in attributes) scrollTo(0, root.scrollHeight);
  }
  for (const button of approvals()) {
    if (places.get(button) !== button.getBoundingClientRect().top) holdBack(button);
  }
}

function approvals() {
  return /** @type {HTMLElement[]} */ (Array.from(main.querySelectorAll("[data-refuse] [data-post]")));
}

/** @param {HTMLElement} button */
function holdBack(button) {
  clearTimeout(Number(button.dataset.timer));
  button.ariaDisabled = "true";
  button.dataset.timer = String(setTimeout(() => button.ariaDisabled = null, SETTLING_MS));
}

/**
 * @param {string} selector
 * @param {string} text
 */
function say(selector, text) {
  if (find(selector).textContent !== text) find(selector).textContent = text;
}

/** @type {WeakSet<Element>} */
const posting = new WeakSet();

/**
 * @param {HTMLElement} control
 * @param {string} path
 * @param {() => string | undefined} body
 */
async function post(control, path, body) {
  if (posting.has(control)) return;
  let fault = "";
  posting.add(control);
  try {
    const response = await request(path, {
      method: "POST",
      headers: { "content-type": "application/json" },
      body: body(),
    });
    if (!response.ok) fault = await complaint(response);
  } catch (error) {
    fault = error instanceof SyntaxError
      ? `That is not JSON: ${error.message}`
      : "No answer from the server, so that may not have happened.";
  }
  posting.delete(control);
  const place = control.closest("form")?.querySelector(".fault");
  if (place) place.textContent = fault;
  // If somebody else has answered first, the form is about to disappear, and the error must outlast it.
  await refresh(AbortSignal.timeout(PATIENCE_MS)).catch(() => {});
  say("#fault", place?.isConnected ? "" : fault);
  poll();
}

main.addEventListener("click", ({ target }) => {
  const button = target instanceof Element && target.closest("[data-post]");
  if (!(button instanceof HTMLElement) || button.ariaDisabled === "true") return;
  const { post: path = "", confirm: question, body } = button.dataset;
  if (!question || confirm(question)) post(button, path, () => body);
});

main.addEventListener("submit", (event) => {
  event.preventDefault();
  const form = /** @type {HTMLFormElement} */ (event.target), { answer, refuse } = form.dataset;
  if (answer) post(form, answer, () => `{"answer":${read(fieldsIn(form)[0])}}`);
  if (refuse) post(form, refuse, () => JSON.stringify({ answer: `no: ${new FormData(form).get("reason")}` }));
});

main.addEventListener("keydown", ({ key, ctrlKey, metaKey, target }) => {
  if (key === "Enter" && (ctrlKey || metaKey) && target instanceof HTMLTextAreaElement) target.form?.requestSubmit();
});

find("#sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const box = /** @type {HTMLInputElement} */ (find("#sign-in input"));
  localStorage.setItem(TOKEN, box.value);
  box.value = "";
  poll();
});

find("#sign-out").addEventListener("click", () => {
  localStorage.removeItem(TOKEN);
  poll();
});

find("#fault").addEventListener("click", () => say("#fault", ""));

function arrive() {
  // The token comes after the #, so that it is in no request and no log.
  const token = location.hash.match(/^#token=([!-~]+)$/)?.[1];
  if (token) {
    localStorage.setItem(TOKEN, token);
    history.replaceState(null, "", "#/");
  }
  say("#fault", "");
  poll();
}

addEventListener("hashchange", arrive);
addEventListener("storage", poll);
document.addEventListener("visibilitychange", poll);
arrive();
