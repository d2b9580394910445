// Figures and times as people read them.

/** @param {number} number */
export const grouped = (number) => Math.round(number).toLocaleString("en");

/**
 * @param {number} count
 * @param {string} noun
 */
export const counted = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;

/** @param {number} number */
export const compact = (number) =>
  number.toLocaleString("en", { notation: "compact", maximumSignificantDigits: number < 10 ? 2 : 3 });

/** @param {number} perSecond */
export const rate = (perSecond) => `${compact(perSecond)}/s`;

/** @param {number} count */
export function bytes(count) {
  const power = Math.max(0, Math.min(3, Math.floor(Math.log2(count) / 10)));
  return `${Number((count / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

/** @param {number} seconds */
export function duration(seconds) {
  const whole = Math.max(0, Math.floor(seconds));
  const [minutes, hours] = [Math.floor(whole / 60), Math.floor(whole / 3600)];
  if (whole < 60) return `${whole}s`;
  if (minutes < 60) return `${minutes}m ${whole % 60}s`;
  return hours < 24 ? `${hours}h ${minutes % 60}m` : `${Math.floor(hours / 24)}d ${hours % 24}h`;
}

/**
 * @param {string} then
 * @param {string} now The agent's time, which need not be the browser's.
 */
export const age = (then, now) => duration((Date.parse(now) - Date.parse(then)) / 1000);

/**
 * In the browser's zone, as 2027-01-04 19:05:00.123.
 * @param {string | number} time
 */
export function stamp(time) {
  const date = new Date(time);
  return new Date(date.getTime() - date.getTimezoneOffset() * 60000).toISOString().slice(0, -1).replace("T", " ");
}

/**
 * Without the date if that is today's.
 * @param {string} time
 */
export const moment = (time) => stamp(time).replace(stamp(Date.now()).slice(0, 11), "");

/** @param {Verdict} stuck */
export const describeStuck = ({ version, reason }) =>
  `cannot run ${version ? `version ${version}` : "its own flow"}: ${reason}`;
