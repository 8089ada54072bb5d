// Polls the server, which renders all HTML, and manages toasts and keyboard shortcuts.

import { drawCharts } from "./charts.js";

const REFRESH_MS = 2000;
const STALE_TIMEOUT_MS = 8000;
const TOAST_MS = 6000;
const [main, live, stale, toast] = ["main", "live", "stale", "toast"].map((id) =>
  document.getElementById(id),
);
let refreshTimer, toastTimer, staleTimer, requestStartedAt;

function scheduleRefresh(delay) {
  clearTimeout(refreshTimer);
  refreshTimer = setTimeout(() => {
    // A refresh could remove selected text or checked rows.
    const hasSelection = !getSelection().isCollapsed || main.querySelector("[name=ids]:checked");
    renderLiveStatus(!stale.hidden, hasSelection);
    if (hasSelection || document.hidden || live.ariaPressed === "false") scheduleRefresh(REFRESH_MS);
    else htmx.trigger(main, "refresh");
  }, delay);
}

function renderLiveStatus(isStale, hasSelection = false) {
  stale.hidden = !isStale;
  const isFrozen = live.ariaPressed === "false";
  live.className = isStale ? "bad" : isFrozen || hasSelection ? "warn" : "good";
  live.textContent = isStale ? "Offline" : isFrozen ? "Frozen" : hasSelection ? "Held" : "Live";
}

function showRequestFailure(text) {
  clearTimeout(toastTimer);
  const note = Object.assign(document.createElement("p"), { className: "note bad", textContent: text });
  toast.replaceChildren(note);
}

document.addEventListener("htmx:config:request", ({ detail: { ctx } }) => {
  ctx.request.headers["X-Headrace-Proof"] = document.body.dataset.csrfToken;
  if (ctx.sourceElement !== main) return;
  requestStartedAt = performance.now();
  // A database that hangs gives no error for a long time.
  clearTimeout(staleTimer);
  staleTimer = setTimeout(renderLiveStatus, STALE_TIMEOUT_MS, true);
});

document.addEventListener("htmx:finally:request", ({ detail: { ctx } }) => {
  const status = ctx.response?.status;
  if (ctx.sourceElement === main) {
    clearTimeout(staleTimer);
    renderLiveStatus(!(status < 500));
    // Back off when responses are slow, to spare a busy database.
    scheduleRefresh(Math.min(Math.max(REFRESH_MS, 20 * (performance.now() - requestStartedAt)), 15000));
  } else if (status === undefined && ctx.status.startsWith("error")) {
    renderLiveStatus(true);
    showRequestFailure("That failed: the server did not answer, so the change may not have been saved.");
  } else if (status >= 400 && !toast.querySelector(".note.bad")) {
    showRequestFailure(`That failed with HTTP status ${status}.`); // A proxy's page, or a crash.
  } else if (status < 400) {
    clearTimeout(toastTimer);
    if (toast.querySelector("form")) return; // A confirmation prompt does not time out.
    toastTimer = setTimeout(() => toast.replaceChildren(), TOAST_MS);
    // An edited field would keep its typed value instead of showing the server's.
    for (const form of ctx.sourceElement.closest(".setting, section")?.querySelectorAll("form") ?? []) {
      form.reset();
    }
    // Until a success is seen, a resubmission has the same key, and so is applied once.
    const key = ctx.sourceElement.querySelector("[name=idempotency_key]");
    if (key) key.value = crypto.getRandomValues(new Uint32Array(4)).join("-");
    htmx.trigger(main, "refresh");
  } else {
    clearTimeout(toastTimer);
    // After a conflict the form describes an outdated state, and would be refused again.
    if (status === 409) htmx.trigger(main, "refresh");
  }
});

document.addEventListener("htmx:after:swap", drawCharts);

// Ignore the second click of a double click: by then Pause may have become Resume.
document.addEventListener(
  "click",
  (event) => {
    if (event.detail < 2 || !event.target.closest("main button")) return;
    event.preventDefault();
    event.stopPropagation();
  },
  { capture: true },
);

live.addEventListener("click", () => {
  live.ariaPressed = String(live.ariaPressed === "false");
  renderLiveStatus(!stale.hidden);
});

toast.addEventListener("click", ({ target }) => {
  if ("dismisses" in target.dataset) toast.replaceChildren();
});

document.addEventListener("input", ({ target }) => {
  if (target.dataset.selects) document.getElementById(target.dataset.selects).checked = true;
  if (target.id === "select-all") {
    for (const box of main.querySelectorAll("[name=ids]")) box.checked = target.checked;
  }
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") toast.replaceChildren();
  const search = main.querySelector("[type=search]");
  if (event.key === "/" && search && !event.target.matches("input, select, textarea")) {
    event.preventDefault();
    search.focus();
  }
});

// What was typed for one wait must not answer the next, which a refresh may bring.
const formSubjects = new WeakMap();

function resetOutdatedForms() {
  for (const form of main.querySelectorAll("form[data-subject]")) {
    if (formSubjects.has(form) && formSubjects.get(form) !== form.dataset.subject) form.reset();
    formSubjects.set(form, form.dataset.subject);
  }
}

document.addEventListener("htmx:after:swap", resetOutdatedForms);
resetOutdatedForms();

// A token left in the address would sign the browser in again after a sign-out.
function removeTokenFromAddress() {
  if (new URLSearchParams(location.hash.slice(1)).has("token")) {
    history.replaceState(null, "", location.pathname + location.search);
  }
}

addEventListener("hashchange", removeTokenFromAddress);
removeTokenFromAddress();
drawCharts();
renderLiveStatus(false);
scheduleRefresh(REFRESH_MS);
