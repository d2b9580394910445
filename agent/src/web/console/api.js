// The way to the agent. The token lives as long as the tab does, and goes nowhere but into the header.

const TOKEN = "weirgate-token";

export class Unauthorized extends Error {}

/** @param {string} token */
export const keepToken = (token) => sessionStorage.setItem(TOKEN, token);
export const forgetToken = () => sessionStorage.removeItem(TOKEN);
export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;

/**
 * Keeps the digits of a number in a record as they were written: a 64-bit id does not fit a double.
 * @param {string} _
 * @param {unknown} value
 * @param {{ source?: string }} [context]
 */
const exactly = (_, value, context) =>
  typeof value === "number" && context?.source && context.source !== String(value) && JSON.rawJSON
    ? JSON.rawJSON(context.source)
    : value;

/**
 * @param {string} method
 * @param {string} path
 * @param {{ body?: object | string, signal?: AbortSignal, hasRecords?: boolean }} options
 * @returns {Promise<any>}
 */
export async function call(method, path, { body, signal, hasRecords } = {}) {
  const isFlow = typeof body === "string";
  const headers = {
    authorization: `Bearer ${sessionStorage.getItem(TOKEN)}`,
    "content-type": isFlow ? "application/yaml" : "application/json",
  };
  const request = { method, headers, signal, body: isFlow ? body : JSON.stringify(body) };
  const response = await fetch(`api/v1/${path}`, request).catch((error) => {
    throw signal?.aborted ? error : new Error("The server does not answer.");
  });
  const text = await response.text();
  if (response.ok) return JSON.parse(text, hasRecords ? exactly : undefined);
  const message = text.startsWith("{") ? JSON.parse(text).error : `${response.status} ${response.statusText}`;
  throw response.status === 401 ? new Unauthorized(message) : new Error(message);
}

/**
 * @param {string} path
 * @param {AbortSignal} [signal]
 */
export const get = (path, signal) => call("GET", path, { signal });

/**
 * @param {string} path
 * @param {AbortSignal} signal
 */
export const getRecords = (path, signal) => call("GET", path, { signal, hasRecords: true });

/**
 * @param {string} path
 * @param {object | string} [body]
 */
export const post = (path, body) => call("POST", path, { body });

/**
 * Runs `step` again and again until `signal` aborts, and rests while the tab is hidden.
 * @param {number} pauseMs
 * @param {AbortSignal} signal
 * @param {() => Promise<void>} step
 * @param {(error: unknown) => void} [onError] The bar at the top already tells of an agent that is away.
 */
export async function repeat(pauseMs, signal, step, onError) {
  while (!signal.aborted) {
    let pause = document.hidden ? 500 : pauseMs;
    try {
      if (!document.hidden) await step();
    } catch (error) {
      if (!signal.aborted) onError?.(error);
      pause = 2000;
    }
    await new Promise((wake) => setTimeout(wake, pause));
  }
}
