// The server renders every page. This script writes through the JSON API, updates the page, and handles keyboard
// shortcuts and range selection. Elements opt in with attributes:
//   data-action     the entry of `actions` that a click or a submit runs
//   data-payload    JSON fields that a form adds to its request
//   data-key        the keyboard shortcut that clicks or focuses the element
//   data-navigable  J and K move the focus between these elements
//   data-live       the element is replaced when the server renders it differently

const POLL_INTERVAL_MS = 2000;
const TOAST_DURATION_MS = 8000;
const SEARCH_DEBOUNCE_MS = 150;
const MIN_DRAG_PX = 5;

const queryOne = (selector, root = document) => root.querySelector(selector);
const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const isInputField = (element) => element?.matches("input:not([type=checkbox]), select");

// Requests and notifications

async function sendRequest(method, path, body) {
  const headers = { "X-CSRF-Token": queryOne("meta[name=csrf-token]").content, "Content-Type": "application/json" };
  const response = await fetch(path, { method, headers, body: body && JSON.stringify(body) }).catch(() => {
    throw new Error("The server did not respond. Try again.");
  });
  const result = response.status === 204 ? null : await response.json().catch(() => null);
  if (response.ok) return result;
  const detail = result?.detail ?? `HTTP status ${response.status}`;
  throw new Error(`Request failed: ${Array.isArray(detail) ? detail.map((error) => error.msg).join("; ") : detail}.`);
}

let toastTimer;

function showToast(message, { verdictId = "", isError = false } = {}) {
  const toast = queryOne("#toast");
  toast.hidden = false;
  toast.classList.toggle("failed", isError);
  queryOne("span", toast).textContent = message;
  updateUndoButton(queryOne("button", toast), verdictId);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.hidden = true), TOAST_DURATION_MS);
}

function updateUndoButton(button, verdictId) {
  button.dataset.id = verdictId;
  button.hidden = !verdictId;
}

// Live updates

const renderedHtmlById = new Map(queryAll("[data-live]").map((region) => [region.id, region.outerHTML]));
const refreshState = { commitCount: null, lastRefreshMs: 0, requestedSequence: 0, appliedSequence: 0 };

/** Updates the live regions and returns whether all are current. Unless `force` is set, those in use are skipped. */
async function refreshPage(force = true) {
  const sequence = ++refreshState.requestedSequence;
  const response = await fetch(location.href);
  if (!response.ok) throw new Error(`The server responded with HTTP status ${response.status}.`);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (sequence < refreshState.appliedSequence) return false;
  refreshState.appliedSequence = sequence;
  const regions = queryAll("[data-live]", page);
  const knownRegions = regions.filter((region) => renderedHtmlById.has(region.id));
  if (knownRegions.length < regions.length || response.redirected) location.reload();
  document.title = page.title;
  const changedRegions = knownRegions.filter((region) => renderedHtmlById.get(region.id) !== region.outerHTML);
  const replaceableRegions = changedRegions.filter((region) => force || !isInUse(document.getElementById(region.id)));
  replaceableRegions.forEach(replaceRegion);
  return replaceableRegions.length === changedRegions.length;
}

function isInUse(region) {
  const selection = getSelection();
  if (region.id === "charts" && document.body.matches(".selecting")) return true;
  return region.matches(":active") || (!selection.isCollapsed && selection.containsNode(region, true));
}

/** Replaces the region that has the same id, and moves the focus to the equivalent element in the new one. */
function replaceRegion(newRegion) {
  const oldRegion = document.getElementById(newRegion.id);
  const getKey = (element) => [element.className, element.getAttribute("href"), element.value, element.dataset.id].join();
  const focusedKey = oldRegion.contains(document.activeElement) && getKey(document.activeElement);
  renderedHtmlById.set(newRegion.id, newRegion.outerHTML);
  oldRegion.replaceWith(newRegion);
  if (!focusedKey) return;
  queryAll("a, button", newRegion).find((element) => getKey(element) === focusedKey)?.focus({ preventScroll: true });
}

async function pollServer() {
  const errorNotice = queryOne("#connection-error");
  const refreshIntervalMs = 1000 * document.body.dataset.refreshSeconds;
  const alwaysRefresh = "alwaysRefresh" in document.body.dataset; // Plans and the cluster change without a commit.
  try {
    if (document.hidden) return;
    const response = await fetch("/pulse", { signal: AbortSignal.timeout(5 * POLL_INTERVAL_MS) });
    if (response.status === 401) return location.reload();
    if (!response.ok) throw new Error();
    const { commit_count: commitCount, outage } = await response.json();
    if (outage) throw new Error();
    const isStale = alwaysRefresh || commitCount !== refreshState.commitCount || !errorNotice.hidden;
    if (refreshIntervalMs && isStale && Date.now() - refreshState.lastRefreshMs >= refreshIntervalMs) {
      if (await refreshPage(false)) refreshState.commitCount = commitCount;
      refreshState.lastRefreshMs = Date.now();
    }
    errorNotice.hidden = true;
  } catch {
    if (errorNotice.hidden) errorNotice.textContent = "The server is unavailable, so this page may be stale. Retrying…";
    errorNotice.hidden = false;
  } finally {
    setTimeout(pollServer, POLL_INTERVAL_MS);
  }
}

// Times. Like the charts, the fields use the server's time zone, regardless of the browser's.

const localTimeFormat = new Intl.DateTimeFormat("sv-SE", { timeZone: document.body.dataset.zone, dateStyle: "short", timeStyle: "medium" });
const formatLocalTime = (timeMs) => localTimeFormat.format(timeMs).replace(" ", "T");
const formatIsoTime = (timeMs) => new Date(timeMs).toISOString();
const exactTimesByField = new WeakMap(); // A local time is ambiguous when daylight saving time ends.

function setFieldTime(field, timeMs) {
  field.value = formatLocalTime(timeMs);
  exactTimesByField.set(field, { value: field.value, timeMs });
}

function getFieldTime(field) {
  const exactTime = exactTimesByField.get(field);
  if (exactTime?.value === field.value) return exactTime.timeMs;
  const localMs = Date.parse(`${field.value}Z`);
  const correctOffset = (estimateMs) => estimateMs + localMs - Date.parse(`${formatLocalTime(estimateMs)}Z`);
  return correctOffset(correctOffset(localMs));
}

// Range selection on the host page

const rangeForm = queryOne("#range-form");
const getChartRange = () => [queryOne("#charts").dataset.start * 1000, queryOne("#charts").dataset.end * 1000];
const clampFraction = (fraction) => Math.min(Math.max(fraction, 0), 1);

function selectRange(anchorMs, focusMs) {
  setFieldTime(rangeForm.elements.start, Math.floor(Math.min(anchorMs, focusMs) / 1000) * 1000);
  setFieldTime(rangeForm.elements.end, Math.ceil(Math.max(anchorMs, focusMs) / 1000) * 1000);
  renderSelection();
}

function renderSelection() {
  if (!rangeForm.elements.start.value || !rangeForm.elements.end.value) return;
  const [startMs, endMs] = getChartRange();
  const toPercent = (field) => 100 * clampFraction((getFieldTime(field) - startMs) / (endMs - startMs || 1));
  const [left, right] = [toPercent(rangeForm.elements.start), toPercent(rangeForm.elements.end)];
  document.body.style.setProperty("--selection-left", `${left}%`);
  document.body.style.setProperty("--selection-width", `${Math.max(right - left, 0)}%`);
  document.body.classList.add("selecting");
}

function handlePointerDown(downEvent) {
  const plot = downEvent.target.closest("#charts .plot");
  if (!plot || downEvent.button !== 0) return;
  const bounds = plot.getBoundingClientRect();
  const [startMs, endMs] = getChartRange();
  const getEventTime = ({ clientX }) => startMs + (endMs - startMs) * clampFraction((clientX - bounds.left) / bounds.width);
  const dragController = new AbortController();
  const addDragListener = (type, listener) => document.addEventListener(type, listener, { signal: dragController.signal });
  let hasMoved = false;
  addDragListener("pointermove", (event) => {
    hasMoved ||= Math.abs(event.clientX - downEvent.clientX) >= MIN_DRAG_PX;
    if (hasMoved) selectRange(getEventTime(downEvent), getEventTime(event));
  });
  addDragListener("pointerup", () => {
    dragController.abort();
    if (!hasMoved) return;
    queryOne("#toast").hidden = true;
    rangeForm.hidden = false;
    (downEvent.pointerType === "mouse" ? rangeForm.elements.fault : queryOne(".primary", rangeForm)).focus();
  });
  addDragListener("pointercancel", () => {
    dragController.abort();
    if (rangeForm.hidden) actions.closeRangeForm();
  });
}

// Actions

const getPayload = (form) => JSON.parse(form.dataset.payload ?? "{}");
const getFieldValue = (form, name) => form.elements[name]?.value.trim() || undefined;

/** Sends a verdict and returns its id. */
async function submitVerdict(form, label, range = {}) {
  const anomalous = label === "real";
  const fault = anomalous ? getFieldValue(form, "fault") : undefined;
  const verdict = { ...getPayload(form), ...range, anomalous, fault, note: getFieldValue(form, "note") };
  const { id } = await sendRequest("POST", "/api/v1/verdicts", verdict);
  showToast(`Labelled: ${label}${fault ? `, ${fault}` : ""}.`, { verdictId: id });
  form.reset();
  if (isInputField(document.activeElement)) document.activeElement.blur();
  return id;
}

function renderSuggestionVerdict(form, pressedButton, verdictId) {
  for (const button of queryAll(".verdict-button", form)) button.setAttribute("aria-pressed", button === pressedButton);
  updateUndoButton(queryOne("[data-action=withdrawVerdict]", form), verdictId);
}

/** Each action receives the element with `data-action` and, for a form, the button that submitted it. */
const actions = {
  async labelIncident(form, button) {
    await submitVerdict(form, button.value);
    await refreshPage();
  },
  async labelSuggestion(form, button) {
    const previousId = queryOne("[data-action=withdrawVerdict]", form).dataset.id;
    const verdictId = await submitVerdict(form, button.value);
    if (previousId && previousId !== verdictId) await sendRequest("DELETE", `/api/v1/verdicts/${previousId}`);
    renderSuggestionVerdict(form, button, verdictId);
    moveFocus(1, form);
  },
  async withdrawVerdict({ dataset: { id } }) {
    await sendRequest("DELETE", `/api/v1/verdicts/${id}`);
    showToast("Verdict withdrawn.");
    const form = queryOne(`.suggestion [data-id="${id}"]`)?.form;
    if (!form) return refreshPage();
    renderSuggestionVerdict(form, null, "");
    form.focus();
  },
  openRangeForm() {
    const [startMs, endMs] = getChartRange();
    if (rangeForm.hidden) selectRange(endMs - (endMs - startMs) / 10, endMs);
    queryOne("#toast").hidden = true;
    rangeForm.hidden = false;
    rangeForm.elements.start.focus();
  },
  closeRangeForm() {
    if (rangeForm.contains(document.activeElement)) queryOne("[data-action=openRangeForm]").focus({ preventScroll: true });
    rangeForm.hidden = true;
    document.body.classList.remove("selecting");
  },
  async labelRange(form) {
    const [start, end] = [form.elements.start, form.elements.end].map((field) => formatIsoTime(getFieldTime(field)));
    await submitVerdict(form, "real", { start, end });
    actions.closeRangeForm();
    await refreshPage();
  },
  zoomToSelection() {
    if (!rangeForm.reportValidity()) return;
    const query = new URLSearchParams(location.search);
    for (const name of ["start", "end"]) query.set(name, getFieldTime(rangeForm.elements[name]) / 1000);
    location.search = query;
  },
  async addSilence(form) {
    const startMs = getFieldValue(form, "start") && getFieldTime(form.elements.start);
    await sendRequest("POST", "/api/v1/silences", {
      hosts: getFieldValue(form, "hosts"),
      ...getPayload(form),
      start: startMs && formatIsoTime(startMs),
      end: formatIsoTime((startMs ?? Date.now()) + form.elements.hours.value * 3_600_000),
      maintenance: form.elements.maintenance?.checked ?? false,
      note: getFieldValue(form, "note"),
    });
    showToast("Silence added.");
    form.reset();
    await refreshPage();
  },
  async endSilence({ dataset: { id } }) {
    await sendRequest("DELETE", `/api/v1/silences/${id}`);
    showToast("Silence ended.");
    await refreshPage();
  },
  async approvePlan({ dataset }) {
    if (!confirm(dataset.confirm)) return; // A live update may have moved another plan under the pointer.
    await sendRequest("POST", `/api/v1/plans/${dataset.id}/approve`).finally(refreshPage);
    showToast("Plan approved.");
  },
  async dismissPlan({ dataset: { id } }) {
    await sendRequest("POST", `/api/v1/plans/${id}/dismiss`).finally(refreshPage);
    showToast("Plan dismissed.");
  },
  async proposeEvacuation({ dataset: { id: host } }) {
    const { id } = await sendRequest("POST", "/api/v1/plans", { host, kind: "evacuate" });
    location.assign(`/plans/${id}`);
  },
  async applySearch(form) {
    const query = new URLSearchParams(location.search);
    query.set("q", form.elements.q.value);
    query.delete("page");
    history.replaceState(null, "", `?${query}`);
    await refreshPage();
  },
  async signOut() {
    await sendRequest("POST", "/logout");
    location.assign("/login");
  },
};

async function runAction(element, button) {
  const allowsConcurrentRuns = element.dataset.action === "applySearch";
  if (element.ariaBusy === "true") return;
  element.ariaBusy = String(!allowsConcurrentRuns);
  try {
    await actions[element.dataset.action](element, button);
  } catch (error) {
    showToast(error.message, { isError: true });
  } finally {
    element.ariaBusy = null;
  }
}

// Keyboard shortcuts

function moveFocus(offset, current = document.activeElement.closest("[data-navigable]") ?? queryOne(".suggestion.current")) {
  const elements = queryAll("[data-navigable]");
  const next = elements[elements.indexOf(current) + offset] ?? current;
  next?.focus({ preventScroll: true });
  next?.scrollIntoView({ block: "nearest" });
}

function handleKeyDown(event) {
  if (event.key === "Escape") {
    if (rangeForm) actions.closeRangeForm();
    if (isInputField(event.target)) event.target.blur();
    return;
  }
  // A note applies to any label, but Enter would submit the form with its first button, which is Real.
  if (event.key === "Enter" && !event.isComposing && event.target.matches("[data-action=labelIncident] [name=note]")) {
    event.preventDefault();
    return event.target.blur();
  }
  if (event.ctrlKey || event.metaKey || event.altKey || isInputField(event.target)) return;
  const key = event.key.toLowerCase();
  if (key !== "?" && queryOne("#shortcuts:popover-open")) return; // Trying a key from the list must not give a verdict.
  if (event.repeat && !"jk".includes(key)) return;
  // The last match is used, so that U withdraws the toast's verdict while the toast is visible.
  const target = queryAll("[data-key]").findLast(
    (element) => element.dataset.key === key && element.checkVisibility() && !element.closest(".suggestion:not(.current)"),
  );
  if (target) target[isInputField(target) ? "focus" : "click"]();
  else if (key === "j" || key === "k") moveFocus(key === "j" ? 1 : -1);
  else return;
  event.preventDefault();
}

function setCurrentSuggestion(currentForm) {
  if (currentForm) for (const form of queryAll(".suggestion")) form.classList.toggle("current", form === currentForm);
}

let searchTimer;

document.addEventListener("input", ({ target: { form } }) => {
  if (form === rangeForm) renderSelection();
  if (form.dataset.action !== "applySearch") return;
  clearTimeout(searchTimer);
  searchTimer = setTimeout(() => runAction(form), SEARCH_DEBOUNCE_MS);
});
document.addEventListener("submit", (event) => {
  event.preventDefault();
  runAction(event.target, event.submitter);
});
document.addEventListener("click", ({ target }) => {
  const button = target.closest("button[data-action]");
  if (button) runAction(button);
});
document.addEventListener("focusin", ({ target }) => setCurrentSuggestion(target.closest(".suggestion")));
document.addEventListener("keydown", handleKeyDown);
document.addEventListener("pointerdown", handlePointerDown);
setCurrentSuggestion(queryOne(".suggestion"));
setTimeout(pollServer, POLL_INTERVAL_MS);
