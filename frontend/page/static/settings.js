// Reads the settings panel. The server does the checking, so that a wrong value is refused in its words.

const controls = [...document.querySelectorAll("#settings [name]")];
for (const control of controls) control.oninput = () => (control.ariaInvalid = "false");

export function systemMessages() {
  const content = document.querySelector("#system").value;
  return content.trim() ? [{ role: "system", content }] : [];
}

export function requestFields() {
  const filled = controls.filter((control) => control.value.trim());
  return Object.fromEntries(filled.map((control) => [control.name, valueOf(control)]));
}

/** Marks the control of the field that an error names, and no other. */
export function markInvalid(field) {
  for (const control of controls) control.ariaInvalid = String(control.name === field);
}

/** What is not a number is sent as it was typed. */
function valueOf(control) {
  const text = control.value.trim();
  if (control.name === "seed") return /^[-+]?\d+$/.test(text) ? String(BigInt(text)) : text;
  // Many phones offer only a decimal comma.
  const number = Number(control.inputMode === "decimal" ? text.replace(",", ".") : text);
  return Number.isFinite(number) ? number : text;
}
