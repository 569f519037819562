export function duration(ms) {
  return ms >= 10000 ? `${(ms / 1000).toFixed(2)} s` : `${ms.toFixed(ms >= 1000 ? 0 : 1)} ms`;
}

export const short = (value) => String(Number(value.toPrecision(3)));

export const percent = (fraction) => `${short(fraction * 100)}%`;

export const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
