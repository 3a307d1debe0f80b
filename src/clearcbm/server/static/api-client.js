// The HTTP client. Every URL is relative, so the page also works under a reverse proxy's path prefix.

const REQUEST_TIMEOUT_MS = 30_000;
const PERMANENT_STATUS_CODES = [404, 409, 413, 422];

/** Request options that disable the timeout. */
export const NO_TIMEOUT = { signal: null };

class ApiError extends Error {
  /** A `status` of 0 means that no complete response arrived. */
  constructor(message, status = 0, body = {}) {
    super(message);
    this.status = status;
    this.body = body;
  }

  /** True if the server rejected the request itself, so that a retry cannot succeed. */
  get isPermanent() {
    return PERMANENT_STATUS_CODES.includes(this.status);
  }
}

/** Build the URL of an API route, omitting `parameters` that are null or undefined. */
export function buildUrl(path, parameters = {}) {
  const entries = Object.entries(parameters).filter(([, value]) => value !== null && value !== undefined);
  return `api/${path}?${new URLSearchParams(entries)}`;
}

/** Return the response, or throw an ApiError unless its status is 2xx. `options` are passed to `fetch`. */
export async function sendRequest(path, parameters, options = {}) {
  let response;
  try {
    response = await fetch(buildUrl(path, parameters), { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS), ...options });
  } catch {
    throw new ApiError("The server does not answer.");
  }
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new ApiError(body.detail ?? `The server answered with status ${response.status}.`, response.status, body);
}

export async function fetchJson(path, parameters, options) {
  const response = await sendRequest(path, parameters, options);
  return response.json().catch(() => {
    throw new ApiError("The server's answer was cut short.");
  });
}

export function postJson(path, parameters, body = {}) {
  const headers = { "content-type": "application/json" };
  return fetchJson(path, parameters, { method: "POST", headers, body: JSON.stringify(body) });
}

/** Call `callback` forever, with `intervalMs` between the end of one call and the start of the next. */
export async function pollForever(callback, intervalMs) {
  for (;;) {
    await callback();
    await new Promise((resolve) => setTimeout(resolve, intervalMs));
  }
}
