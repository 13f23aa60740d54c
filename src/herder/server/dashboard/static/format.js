// Figures as people read them. A figure that is not known is a dash, never a zero.

const orDash = (format) => (value) => (Number.isFinite(value) ? format(value) : "–");
const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const whole = orDash(WHOLE.format);
export const rate = orDash((value) => SHORT.format(Math.round(value * 100) / 100));
export const percent = orDash((share) => `${Math.round(share * 100)}%`);
export const duration = orDash((secs) => (secs < 0.9995 ? `${rate(secs * 1000)} ms` : `${rate(secs)} s`));

export const age = orDash((secs) => {
  if (secs < 60) return `${Math.floor(secs)} s`;
  return secs < 3600 ? `${Math.floor(secs / 60)} min` : `${Math.floor(secs / 3600)} h`;
});

export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
export const ratio = (part, total) => (part !== null && total > 0 ? part / total : null);
export const sum = (values) => values.reduce((total, value) => total + value, 0);
