// Renders the state that the server returns for each action. Text is only ever set as textContent.

const CLASS_KEYS = [..."1234567890abcdefghijklmopqrtvwxyz"]; // N, S and U are commands.
const SAMPLING_DESCRIPTIONS = new Map([
  ["representative", "Chosen as typical of many windows."],
  ["uncertain", "Chosen because the model is uncertain."],
  ["random", "Drawn at random, to measure accuracy."],
  ["search", "A search result."],
]);

const getElement = (id) => document.getElementById(id);
const formatPercent = (fraction) => `${Math.round(100 * fraction)}%`;
const player = getElement("player");
const nameInput = getElement("new-class-name");
// A reload retains the tab's clip and its undo history.
const tabId = (sessionStorage.tabId ??= crypto.randomUUID());
const mediaById = new Map();
let state = null;
let displayedId = null;
let isBusy = false;

function formatTime(timeS) {
  const minutes = Math.floor(timeS / 60);
  const seconds = (timeS - 60 * minutes).toFixed(1).padStart(4, "0").replace(".0", "");
  return `${Math.floor(minutes / 60)}:${String(minutes % 60).padStart(2, "0")}:${seconds}`;
}

function createElement(tagName, text, className = "") {
  return Object.assign(document.createElement(tagName), { textContent: text, className });
}

function showStatus(text, isError = false) {
  Object.assign(getElement("status"), { textContent: text, className: isError ? "error" : "" });
}

async function sendAction(action, fields = {}) {
  if (isBusy) return false; // Otherwise a key press could label a clip before it is displayed.
  document.body.ariaBusy = isBusy = true;
  try {
    const response = await fetch(`action${location.search}`, {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify({ action, tab: tabId, id: state?.item?.id, ...fields }),
    });
    const result = await response.json();
    showStatus(result.error ?? result.message, !response.ok);
    state = result.state ?? state;
    if (state) await renderState();
    return response.ok;
  } catch {
    showStatus(
      "Not confirmed: the server has stopped. Earlier labels are saved. " +
        "Run asc-jax label again, and open the new address that it prints.",
      true,
    );
    return false;
  } finally {
    document.body.ariaBusy = isBusy = false;
  }
}

// Resolves to the object URLs of a clip's spectrogram and audio.
function loadMedia(id) {
  async function fetchObjectUrl(route) {
    const response = await fetch(`${route}/${id}${location.search}`);
    if (!response.ok) throw new Error((await response.json()).error);
    return URL.createObjectURL(await response.blob());
  }
  if (!mediaById.has(id)) {
    const media = Promise.all(["spectrogram", "audio"].map(fetchObjectUrl));
    mediaById.set(id, media.catch((error) => error));
  }
  return mediaById.get(id);
}

async function renderMedia() {
  const id = state.item?.id ?? null;
  if (id !== displayedId) {
    player.pause();
    const media = id === null ? null : await loadMedia(id);
    const hasMedia = Array.isArray(media);
    getElement("plot").hidden = player.hidden = !hasMedia;
    if (hasMedia) {
      [getElement("spectrogram").src, player.src] = media;
      player.play().catch(() => {}); // Browsers block playback until the first key press.
    } else {
      player.removeAttribute("src");
      if (media) showStatus(`This clip cannot be read: ${media.message}`, true);
    }
    displayedId = id;
  }
  for (const [cachedId, media] of mediaById) {
    if (cachedId === id || state.preload_ids.includes(cachedId)) continue;
    mediaById.delete(cachedId);
    media.then((urls) => Array.isArray(urls) && urls.forEach(URL.revokeObjectURL));
  }
  state.preload_ids.forEach(loadMedia);
}

async function renderState() {
  await renderMedia();
  const { item, is_review: isReview, done_count: doneCount, pending_count: pendingCount } = state;
  getElement("title").textContent = isReview ? "Review" : "Label";
  getElement("summary").textContent = [
    `${doneCount} ${isReview ? "reviewed" : "labelled"} in ${state.table_name}`,
    pendingCount && `${pendingCount} of its rows to do`,
    state.skipped_count && `${state.skipped_count} skipped`,
  ].filter(Boolean).join(" · ");
  Object.assign(getElement("warning"), { textContent: state.warning, hidden: !state.warning });
  getElement("finished").textContent = `No clip is left. To train: asc-jax --config=scenes --config.data.source=${state.table_path}`;
  getElement("item").hidden = getElement("new-class").hidden = !item;
  getElement("skip").disabled = getElement("play").disabled = !item;
  getElement("finished").hidden = Boolean(item);
  getElement("choices").hidden = false;
  getElement("undo").disabled = !state.can_undo;
  getElement("restore").hidden = !state.skipped_count;
  if (item) renderItem(item);
  renderClasses(item);
  renderProgress(state.progress);
}

function renderItem(item) {
  getElement("item-name").textContent = item.name;
  getElement("item-directory").textContent = item.directory;
  getElement("item-time").textContent =
    item.end_s === null ? "" : `${formatTime(item.start_s ?? 0)} to ${formatTime(item.end_s)}`;
  getElement("item-details").textContent = [
    SAMPLING_DESCRIPTIONS.get(item.sampling),
    item.label && item.suggested_label && `The model's best other class is “${item.suggested_label}”.`,
    item.tags.length && `AudioSet: ${item.tags.join("; ")}.`,
  ].filter(Boolean).join(" ");
  getElement("accept-text").textContent =
    item.label ? `Confirm the label: ${item.label}` : `Accept the prediction: ${item.suggested_label}`;
}

function renderClasses(item) {
  const maxCount = Math.max(1, ...state.classes.map(({ count }) => count));
  getElement("accept").hidden = !(item?.label ?? item?.suggested_label);
  getElement("classes").replaceChildren(
    ...state.classes.map(({ name, count }, index) => {
      const button = createElement("button", "", name === item?.suggested_label ? "suggested" : "");
      const key = CLASS_KEYS[index]?.toUpperCase() ?? "";
      button.append(createElement("kbd", key), createElement("bdi", name), createElement("span", count, "note"));
      button.style.setProperty("--fraction", formatPercent(count / maxCount));
      button.disabled = !item;
      button.addEventListener("click", () => sendAction("label", { label: name }));
      return button;
    }),
  );
}

function renderProgress(progress) {
  getElement("progress").hidden = !progress;
  if (!progress) return;
  const { accuracy, interval, changed_fraction: changedFraction } = progress;
  getElement("accuracy").textContent =
    accuracy === null
      ? `Too few random windows to estimate accuracy: ${progress.random_count} so far.`
      : `The prediction was correct for ${formatPercent(accuracy)} of the last ${progress.random_count} random ` +
        `windows (95% confidence interval ${interval.map(formatPercent).join(" to ")}).`;
  const statusText = progress.has_converged
    ? "The predictions have converged: train now."
    : "More labels are likely to help.";
  getElement("convergence").className = progress.has_converged ? "converged" : "";
  getElement("convergence").textContent =
    changedFraction === null
      ? "Too few labels to measure whether more would help."
      : `The last ${progress.recent_count} labels changed the prediction for ` +
        `${formatPercent(changedFraction)} of the windows. ${statusText}`;
}

function movePlayhead() {
  getElement("playhead").style.left = `${(100 * player.currentTime) / player.duration || 0}%`;
  if (!player.paused) requestAnimationFrame(movePlayhead);
}

const clickHandlers = {
  accept: () => sendAction("label", { label: state.item.label ?? state.item.suggested_label }),
  play: () => (player.paused ? player.play().catch(() => {}) : player.pause()),
  plot: (event) => {
    const { left, width } = event.currentTarget.getBoundingClientRect();
    player.currentTime = ((event.clientX - left) / width) * player.duration || 0;
  },
  skip: () => sendAction("skip"),
  undo: () => sendAction("undo"),
  restore: () => sendAction("restore"),
};
for (const [id, handler] of Object.entries(clickHandlers)) {
  getElement(id).addEventListener("click", handler);
}
// After a mouse click, Enter and Space must not activate the clicked button again.
document.addEventListener("click", (event) => event.detail && event.target.closest("button")?.blur());
for (const type of ["play", "seeked", "emptied"]) player.addEventListener(type, movePlayhead);

getElement("new-class").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (await sendAction("label", { label: nameInput.value })) {
    nameInput.value = "";
    nameInput.blur();
    scrollTo(0, 0);
  }
});

document.addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  if (event.target === nameInput) {
    if (key === "escape") nameInput.blur();
    return;
  }
  const isNativeActivation = ["enter", " "].includes(key) && event.target.matches("button, audio");
  if (event.ctrlKey || event.metaKey || event.altKey || isNativeActivation) return;
  const commandId = { enter: "accept", " ": "play", s: "skip", u: "undo", n: "new-class-name" }[key];
  const target = commandId ? getElement(commandId) : getElement("classes").children[CLASS_KEYS.indexOf(key)];
  if (!target) return;
  event.preventDefault();
  if (target === nameInput) nameInput.focus();
  else if (!event.repeat && !target.hidden) target.click();
});

await sendAction("refresh");
