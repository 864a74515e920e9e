// deno-lint-ignore-file no-unused-vars
// What a runner that has been taken over can do: HTTP/2 and gRPC by hand, so that it can break any rule.
// hostile_runner.py puts VERSION and METHOD before this text, and a test's own code after it.
const [DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS, , PING, GOAWAY, WINDOW_UPDATE, CONTINUATION] = Array(10).keys();
const MIB = 1 << 20;
const utf8 = (text) => new TextEncoder().encode(text);
const u32 = (number) => Uint8Array.of(number >>> 24, number >>> 16, number >>> 8, number);
const forever = () => new Promise(() => setInterval(() => {}, 1000));

function join(parts) {
  const whole = new Uint8Array(parts.reduce((size, part) => size + part.length, 0));
  parts.reduce((at, part) => (whole.set(part, at), at + part.length), 0);
  return whole;
}

function write(bytes) {
  for (let at = 0; at < bytes.length;) at += Deno.stdout.writeSync(bytes.subarray(at));
}

const h2 = (type, flags, stream, body = []) => join([u32(body.length).subarray(1), [type, flags], u32(stream), body]);
const message = (bytes, compressed = 0) => join([[compressed], u32(bytes.length), bytes]);
const frameOf = (...items) => message(utf8(JSON.stringify({ items })));

let unread = new Uint8Array();
let received = new Uint8Array();
let reading = true;
const credit = { connection: 65535, stream: 65535 };
const inbox = [];

async function take(size) {
  while (unread.length < size) {
    const buffer = new Uint8Array(1 << 16);
    const count = await Deno.stdin.read(buffer);
    if (count === null) Deno.exit(0);
    unread = join([unread, buffer.subarray(0, count)]);
  }
  const taken = unread.slice(0, size);
  unread = unread.subarray(size);
  return taken;
}

/** Handle one HTTP/2 frame of the host's. */
async function listen() {
  const head = new DataView((await take(9)).buffer);
  const [type, flags, stream] = [head.getUint8(3), head.getUint8(4), head.getUint32(5)];
  const body = await take(head.getUint32(0) >>> 8);
  const view = new DataView(body.buffer);
  if (type === WINDOW_UPDATE) credit[stream ? "stream" : "connection"] += view.getUint32(0);
  if (type === PING && !flags) write(h2(PING, 1, 0, body));
  if (type === SETTINGS && !flags) {
    for (let at = 0; at < body.length; at += 6) {
      if (view.getUint16(at) === 4) credit.stream += view.getUint32(at + 2) - 65535;
    }
    write(h2(SETTINGS, 1, 0));
  }
  if (type !== DATA || !body.length || !reading) return;
  write(join([0, 1].map((id) => h2(WINDOW_UPDATE, 0, id, u32(body.length)))));
  received = join([received, body]);
  for (let end; received.length >= 5 && received.length >= (end = 5 + new DataView(received.buffer).getUint32(1));) {
    inbox.push(...JSON.parse(new TextDecoder().decode(received.subarray(5, end))).items.filter((item) => !item.part));
    received = received.slice(end);
  }
}

/** From now on the host gets no window for its frames. */
const stopReading = () => reading = false;

async function next(kind) {
  for (;;) {
    while (!inbox.length) await listen();
    const item = inbox.shift();
    if (item[kind]) return item;
  }
}

/** Bytes on the stream, within the host's flow control. */
async function sendBytes(bytes) {
  for (let at = 0; at < bytes.length;) {
    while (Math.min(credit.connection, credit.stream) <= 0) await listen();
    const size = Math.min(bytes.length - at, 16384, credit.connection, credit.stream);
    write(h2(DATA, 0, 1, bytes.subarray(at, at += size)));
    credit.connection -= size;
    credit.stream -= size;
  }
}

const send = (...items) => sendBytes(frameOf(...items));

/** `item`, with a text of `size` bytes that begins with `head` and is filled with the character `fill`. */
async function sendLong(item, size, { head = "", fill = "x", tail = "" } = {}) {
  const [step, width] = [1 << 17, utf8(fill).length];
  const part = frameOf({ part: {}, text: fill.repeat(step) });
  let left = Math.floor((size - utf8(head + tail).length) / width);
  if (head) await send({ part: {}, text: head });
  for (; left > step; left -= step) await sendBytes(part);
  await send({ ...item, text: fill.repeat(left) + tail });
}

/** `count` items, made by `make(1)`, `make(2)` ... */
async function sendMany(count, make, perFrame = 500) {
  for (let done = 0; done < count; done += perFrame) {
    await send(...Array.from({ length: Math.min(perFrame, count - done) }, (_, index) => make(done + index + 1)));
  }
}

function openStream(id, changes = {}) {
  const headers = {
    ":method": "POST",
    ":scheme": "http",
    ":path": METHOD,
    ":authority": "host",
    "content-type": "application/grpc+json",
    "te": "trailers",
    "flowcage-protocol": String(VERSION),
    ...changes,
  };
  const fields = Object.entries(headers).filter(([, value]) => value !== null);
  const literals = fields.flatMap(([name, value]) => [[0, name.length], utf8(name), [value.length], utf8(value)]);
  write(h2(HEADERS, 4, id, join(literals)));
}

function connect(headers) {
  write(join([utf8("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"), h2(SETTINGS, 0, 0)]));
  openStream(1, headers);
}

/** Behave until the script's body is due to run. */
async function begin(headers) {
  connect(headers);
  await next("prepare");
  await send({ prepared: {} });
  await next("go");
}

const call = (id, text = "x", options = {}) => ({ call: { id, ...options }, text });
