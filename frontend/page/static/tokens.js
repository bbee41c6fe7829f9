// Draws tokens coloured by probability, and the card with one token's alternatives.

// A token's band is how many of these its probability lies below. The legend in index.html repeats them.
const BAND_EDGES = [0.8, 0.4, 0.15, 0.03];
const GAP = 8; // pixels around the card

const card = document.querySelector("#inspector");
document.addEventListener("pointerdown", closeCard);

export class TokenStrip {
  #element;
  #tokenOf = new WeakMap();

  constructor(element) {
    this.#element = element;
    element.addEventListener("pointerover", (event) => this.#inspect(event.target));
    element.addEventListener("focusin", (event) => this.#inspect(event.target));
    element.addEventListener("click", (event) => this.#inspect(event.target));
    element.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && closeCard());
    element.addEventListener("focusout", closeCard);
    element.addEventListener("keydown", (event) => this.#move(event));
  }

  /** Appends the tokens that are not drawn yet. */
  draw(tokens) {
    for (const token of tokens.slice(this.#element.childElementCount)) {
      const span = create("span", token.characters);
      span.dataset.band = BAND_EDGES.filter((edge) => Math.exp(token.logprob) < edge).length;
      span.tabIndex = this.#element.firstChild ? -1 : 0; // a reply is one stop for the Tab key
      span.setAttribute("aria-describedby", card.id);
      this.#tokenOf.set(span, token);
      this.#element.append(span);
    }
  }

  #move(event) {
    const next = {
      ArrowLeft: event.target.previousSibling,
      ArrowRight: event.target.nextSibling,
      Home: this.#element.firstChild,
      End: this.#element.lastChild,
    }[event.key];
    if (!next) return;
    event.preventDefault();
    this.#element.querySelector('[tabindex="0"]').tabIndex = -1;
    next.tabIndex = 0;
    next.focus();
  }

  #inspect(span) {
    const token = this.#tokenOf.get(span);
    if (!token) return;
    const isChosen = (other) => other.token === token.token && other.logprob === token.logprob;
    const listed = token.top_logprobs.some(isChosen) ? token.top_logprobs : [...token.top_logprobs, token];
    card.replaceChildren(...listed.map((other) => row(other, isChosen(other))));
    card.hidden = false;
    placeCard([...span.getClientRects()].at(-1));
  }
}

export function closeCard() {
  card.hidden = true;
}

function row({ token, logprob }, chosen) {
  const percent = 100 * Math.exp(logprob);
  const element = create("p");
  const name = token.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "→");
  element.append(create("code", name), create("span", percent < 0.1 ? "<0.1%" : `${percent.toFixed(1)}%`));
  element.style.setProperty("--share", `${percent}%`);
  element.ariaCurrent = String(chosen);
  return element;
}

/** Below the token if it fits, else above. It lies in the scrolled area, and so moves with the token. */
function placeCard(token) {
  const area = card.offsetParent;
  const { left, top, bottom } = area.getBoundingClientRect();
  const fitsBelow = token.bottom + GAP + card.offsetHeight < bottom;
  const y = fitsBelow ? token.bottom + GAP : Math.max(top, token.top - GAP - card.offsetHeight);
  card.style.top = `${y - top + area.scrollTop}px`;
  card.style.left = `${Math.min(token.left - left, area.clientWidth - card.offsetWidth - GAP)}px`;
}

function create(tag, textContent = "") {
  return Object.assign(document.createElement(tag), { textContent });
}
