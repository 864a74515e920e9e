// @ts-check
/// <reference lib="dom" />
// Reads a form that pages/questions.py made. It gives JSON as text, so that no number is rounded on the way.

/**
 * `undefined` for an optional field that was left empty. Throws if a field for JSON holds none.
 * @param {HTMLElement} field
 * @returns {string | undefined}
 */
export function read(field) {
  if (!isFilled(field) && !("required" in field.dataset)) return undefined;
  const box = /** @type {HTMLInputElement} */ (field.querySelector("input, textarea, select"));
  const checked = Array.from(field.querySelectorAll("input")).filter((each) => each.checked).map((each) => each.value);
  switch (field.dataset.kind) {
    case "object": {
      const entries = fieldsIn(field).map((part) => [part.dataset.name, read(part)]);
      return `{${entries.filter(([, value]) => value !== undefined).map((entry) => entry.join(":")).join(",")}}`;
    }
    case "several":
      return `[${checked.join(",")}]`;
    case "lines":
      return JSON.stringify(box.value.split("\n").filter(Boolean));
    case "text":
      return JSON.stringify(box.value);
    case "one":
      return (box.type === "radio" ? checked[0] : box.value) || undefined;
    case "number":
      // A browser also takes .5 and 007, which are not JSON.
      return /^(-?[1-9]\d*)?$/.test(box.value) ? box.value || undefined : JSON.stringify(Number(box.value));
    default:
      if (!box.value) return undefined;
      JSON.parse(box.value);
      return box.value;
  }
}

/** @param {Element} parent */
export function fieldsIn(parent) {
  return /** @type {HTMLElement[]} */ (Array.from(parent.querySelectorAll(":scope > [data-kind]")));
}

/** @param {HTMLElement} field */
function isFilled(field) {
  const boxes = /** @type {HTMLInputElement[]} */ (Array.from(field.querySelectorAll("input, textarea, select")));
  return boxes.some((box) => ["radio", "checkbox"].includes(box.type) ? box.checked : box.value !== "");
}
