// Numbers and times as people read them. What is not known is a dash.

const known = (format) => (value, ...rest) => (value === null || value === undefined ? "–" : format(value, ...rest));
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const count = known((value) => value.toLocaleString("en"));
export const compact = known((value) => short.format(value));
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const sum = (values) => values.reduce((total, value) => total + value, 0);

export const bytes = known((value) => {
  const power = Math.min(5, Math.floor(Math.log2(Math.max(value, 1)) / 10));
  const scaled = value / 1024 ** power;
  return `${+scaled.toFixed(scaled < 100 ? 1 : 0)} ${["B", "KB", "MB", "GB", "TB", "PB"][power]}`;
});

export const duration = known((seconds) => {
  if (seconds > 0 && seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 90) return `${+seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
});

export const ago = known((millis, now) =>
  now - millis < 3000 ? "just now" : `${duration(Math.round((now - millis) / 1000))} ago`,
);

export const clock = (millis) => new Date(millis).toLocaleTimeString("en-GB");
// The browser's zone at that instant, such as UTC or GMT-5.
export const zone = (millis) => new Intl.DateTimeFormat("en-GB", { timeZoneName: "short" }).formatToParts(millis).at(-1).value;
export const zonedClock = (millis) => `${clock(millis)} ${zone(millis)}`;
export const instant = (millis) => `${new Date(millis).toLocaleDateString("sv")} ${zonedClock(millis)}`;
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1).toLowerCase();
