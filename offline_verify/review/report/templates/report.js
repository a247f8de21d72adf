"use strict";
const all = (selector, root = document) => [...root.querySelectorAll(selector)];

function clock(seconds) {
  const tenths = Math.round(seconds * 10);
  return `${Math.floor(tenths / 600)}:${((tenths % 600) / 10).toFixed(1).padStart(4, "0")}`;
}

// Each tick's value was quoted for a shell when the report was written.
const command = document.getElementById("command");
const plainCommand = command?.textContent;
const ticks = all(".accept input");
for (const tick of ticks) {
  tick.addEventListener("change", () => {
    const ids = ticks.filter((box) => box.checked).map((box) => box.value);
    const basket = document.getElementById("basket");
    command.textContent = plainCommand + (ids.length ? ` --accept ${ids.join(" ")}` : "");
    basket.querySelector("code").textContent = command.textContent;
    basket.querySelector("strong").textContent = `${ids.length} ticked`;
    basket.hidden = !ids.length;
    for (const button of all(".copy")) button.textContent = "Copy";
  });
}

for (const button of all(".copy")) {
  button.addEventListener("click", async () => {
    const code = button.previousElementSibling;
    getSelection().selectAllChildren(code);
    try {
      await navigator.clipboard.writeText(code.textContent);
      button.textContent = "Copied";
    } catch {
      button.textContent = "Selected"; // the browser allows this page no clipboard
    }
  });
}

for (const clip of all(".clip")) {
  const frames = JSON.parse(clip.dataset.frames);
  const [image, button, slider] = ["img", "button", "input"].map((name) => clip.querySelector(name));
  let timer = null;
  const show = () => {
    const [number, seconds, grade, cause] = frames[slider.value];
    image.style.left = `${-100 * slider.value}%`;
    image.parentElement.className = grade ? `screen flagged ${grade}` : "screen";
    clip.querySelector(".cause").textContent = cause;
    clip.querySelector("figcaption").textContent = `frame ${number} at ${clock(seconds)}`;
  };
  const pause = () => {
    clearTimeout(timer);
    timer = null;
    button.textContent = "Play";
  };
  const playFrom = (position) => {
    slider.value = position;
    show();
    if (position + 1 === frames.length) return pause();
    const gap = frames[position + 1][1] - frames[position][1];
    button.textContent = "Pause";
    timer = setTimeout(playFrom, 1000 * Math.min(gap, 0.2), position + 1);
  };
  button.addEventListener("click", () => (timer === null ? playFrom(0) : pause()));
  image.addEventListener("click", () => button.click());
  slider.addEventListener("input", () => {
    pause();
    show();
  });
  show();
}

for (const timeline of all(".timeline")) {
  const [frames, times] = [timeline.dataset.frames, timeline.dataset.times].map((text) => JSON.parse(text));
  const outputs = all("output[data-values]", timeline).map((output) => [output, JSON.parse(output.dataset.values)]);
  const cursor = timeline.querySelector(".cursor");
  timeline.addEventListener("pointermove", (event) => {
    const box = cursor.parentElement.getBoundingClientRect();
    const fraction = Math.min(Math.max((event.clientX - box.left) / box.width, 0), 1);
    const at = Math.min(Math.floor(fraction * frames.length), frames.length - 1);
    cursor.hidden = false;
    cursor.style.left = `${100 * fraction}%`;
    for (const [output, values] of outputs) output.value = values[at] ?? "";
    timeline.querySelector(".place").value = `frame ${frames[at]} at ${clock(times[at])}`;
  });
  timeline.addEventListener("pointerleave", () => {
    cursor.hidden = true;
    for (const output of all("output", timeline)) output.value = "";
  });
}

for (const band of all(".band")) {
  band.addEventListener("click", () => (document.querySelector(band.hash).closest("details").open = true));
}
