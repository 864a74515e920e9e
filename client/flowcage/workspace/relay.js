// Listens on the workspace's loopback, and carries each connection over stdin and stdout. See relay.py.
const [LISTEN, OPEN, DATA, ACK, END, CLOSE, UNLISTEN] = [0, 1, 2, 3, 4, 5, 6];
const [WINDOW, PIECE] = Deno.args.map(Number);
const ACKED = WINDOW / 2;
const output = Deno.stdout.writable.getWriter();
const listeners = new Map();
const connections = new Map();
let lastId = 0;

function send(kind, id, data = []) {
  const frame = new Uint8Array(9 + data.length);
  const header = new DataView(frame.buffer);
  header.setUint8(0, kind);
  header.setUint32(1, id);
  header.setUint32(5, data.length);
  frame.set(data, 9);
  output.write(frame);
}

async function listen(port) {
  try {
    listeners.set(port, Deno.listen({ hostname: "127.0.0.1", port }));
  } catch {
    return send(UNLISTEN, port);
  }
  send(LISTEN, port);
  for await (const socket of listeners.get(port)) forward(++lastId, port, socket);
}

async function forward(id, port, socket) {
  const connection = { socket, credit: WINDOW, frames: 0, wake() {}, written: Promise.resolve() };
  connections.set(id, connection);
  send(OPEN, id, [port >> 8, port & 255]);
  const buffer = new Uint8Array(PIECE);
  try {
    socket.setNoDelay(true);
    for (let size; (size = await socket.read(buffer)) !== null;) {
      send(DATA, id, buffer.subarray(0, size));
      if (--connection.credit === 0) await new Promise((wake) => connection.wake = wake);
    }
    send(END, id);
  } catch {
    send(CLOSE, id);
  }
}

async function write(id, connection, data) {
  try {
    for (let at = 0; at < data.length;) at += await connection.socket.write(data.subarray(at));
    if (++connection.frames % ACKED === 0) send(ACK, id);
  } catch {
    send(CLOSE, id);
  }
}

async function readExactly(size) {
  const data = new Uint8Array(size);
  for (let at = 0; at < size;) at += await Deno.stdin.read(data.subarray(at)) ?? Deno.exit();
  return data;
}

while (true) {
  const header = new DataView((await readExactly(9)).buffer);
  const [kind, id, data] = [header.getUint8(0), header.getUint32(1), await readExactly(header.getUint32(5))];
  const connection = connections.get(id);
  if (kind === LISTEN) {
    listen(id);
  } else if (kind === UNLISTEN) {
    listeners.get(id)?.close();
    listeners.delete(id);
  } else if (kind === ACK && connection) {
    connection.credit += ACKED;
    connection.wake();
  } else if (kind === DATA && connection) {
    connection.written = connection.written.then(() => write(id, connection, data));
  } else if (kind === CLOSE && connections.delete(id)) {
    connection.written.then(() => connection.socket.close());
  }
}
