export function duration(ms) {
  return ms >= 10000 ? `${(ms / 1000).toFixed(2)} s` : `${ms.toFixed(ms >= 1000 ? 0 : 1)} ms`;
}

export const short = (value, digits = 3) => String(Number(value.toPrecision(digits)));

export const percent = (fraction, digits = 3) => `${short(fraction * 100, digits)}%`;

export const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
