// Loads and runs a folder that `tensmith emit --format wgsl` has written. It needs only WebGPU.
//
//     import { load } from "./model/tensmith.js";
//     const program = await load();
//     const { y } = await program.run({ x: { data: new Float32Array(6), shape: [2, 3] } });
//
// launch.schema.json defines what this file does with each field of launch.json.

const VERSION = 3;
const MOST_GROUPS = 65535; // along one dimension of a grid
const LARGEST_INDEX = 2 ** 31 - 1, MOST_TASKS = LARGEST_INDEX - 2 ** 16;
// A launch binds so many numbers, from a multiple of 64 on, and a submission has room for many.
const MOST_NUMBERS = 1024, NUMBERS_ALIGNMENT = 64, NUMBERS_ROOM = 64 * 256;
const LAUNCHES_PER_CHECK = 1024; // so that a long loop ends soon after a fault

// f16 and bf16 are their bits, and a complex number is two floats. An f64 can only pass through.
const ARRAYS = {
  f32: Float32Array, "complex<f32>": Float32Array, f16: Uint16Array, bf16: Uint16Array,
  f64: Float64Array, "complex<f64>": Float64Array,
  i64: BigInt64Array, i32: Int32Array, i16: Int16Array, i8: Int8Array, i1: Uint8Array,
  ui64: BigUint64Array, ui32: Uint32Array, ui16: Uint16Array, ui8: Uint8Array,
};
const OPS = {
  add: (a, b) => a + b,
  mul: (a, b) => a * b,
  min: (a, b) => (a < b ? a : b),
  max: (a, b) => (a > b ? a : b),
  floordiv: (a, b) => (b < 1n ? a : (a < 0n ? a - b + 1n : a) / b),
};

const wholeWords = (bytes) => Math.ceil(bytes / 4) * 4;
const keyOf = ({ buffer, index }) => `${buffer} ${index}`;

/** `folder` is a URL, by default this file's own. Without a `device`, it opens the best GPU. */
export async function load(folder = new URL(".", import.meta.url), { device } = {}) {
  const base = new URL(String(folder).replace(/\/?$/, "/"), globalThis.location?.href);
  const file = async (name) => {
    const response = await fetch(new URL(name, base));
    if (!response.ok) throw new Error(`cannot load ${response.url}: status ${response.status}`);
    return response;
  };
  const manifest = JSON.parse(await (await file("launch.json")).text(), exactly);
  if (manifest.version !== VERSION || !manifest.files?.source?.endsWith(".wgsl")) {
    throw new Error(`${base}launch.json does not describe WGSL in version ${VERSION}`);
  }
  const [code, constants] = await Promise.all([
    file(manifest.files.source).then((response) => response.text()),
    file(manifest.files.constants).then((response) => response.arrayBuffer()),
  ]);
  if (constants.byteLength !== manifest.constants.bytes) {
    const { bytes } = manifest.constants;
    throw new Error(`${manifest.files.constants} has ${constants.byteLength} bytes, not ${bytes}`);
  }
  const program = new Program(device ?? (await openDevice()), manifest, file);
  await program.prepare(code, constants);
  return program;
}

/** JSON.parse would round a size beyond 2^53. */
function exactly(key, value, context) {
  return Number.isInteger(value) && !Number.isSafeInteger(value)
    ? BigInt(context?.source ?? value)
    : value;
}

/** With WebGPU's default limits, except for buffers as long as the adapter allows. */
async function openDevice() {
  const adapter = await navigator.gpu?.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) throw new Error("this browser has no WebGPU here: it needs https or localhost");
  const { maxBufferSize, maxStorageBufferBindingSize } = adapter.limits;
  return adapter.requestDevice({ requiredLimits: { maxBufferSize, maxStorageBufferBindingSize } });
}

class Program {
  #last = Promise.resolve();

  constructor(device, manifest, file) {
    Object.assign(this, { device, manifest, file, kernels: new Map(), owned: [] });
    const { maxBufferSize, maxStorageBufferBindingSize } = device.limits;
    this.largest = Math.min(maxBufferSize, maxStorageBufferBindingSize, LARGEST_INDEX - 3);
  }

  /** Takes a `{ data, shape }` for each input by name, and gives one for each output. */
  run(inputs) {
    const result = this.#last.then(() => this.#watching(() => new Call(this).run(inputs)));
    this.#last = result.catch(() => {});
    return result;
  }

  /** Frees the constants. */
  destroy() {
    for (const buffer of this.owned) buffer.destroy();
  }

  prepare(code, constants) {
    const { device, manifest } = this;
    return this.#watching(async () => {
      const size = 4 * (NUMBERS_ROOM + MOST_NUMBERS);
      const usage = GPUBufferUsage.UNIFORM | GPUBufferUsage.COPY_DST;
      this.owned.push((this.uniform = device.createBuffer({ size, usage })));
      const first = this.#layout([{ type: "uniform", hasDynamicOffset: true }]);
      this.launchGroup = this.group(first, [{ buffer: this.uniform, size: 4 * MOST_NUMBERS }]);
      this.constants = manifest.constants.tensors.map(({ offset, bytes }) =>
        this.filled(new Uint8Array(constants, offset, bytes), this.owned));
      const module = device.createShaderModule({ code });
      const { messages } = await module.getCompilationInfo();
      const fault = messages.find(({ type }) => type === "error");
      if (fault) throw new Error(`${manifest.files.source}:${fault.lineNum}: ${fault.message}`);
      await Promise.all(manifest.kernels.map((kernel) => this.#compile(module, first, kernel)));
    });
  }

  async #compile(module, first, { name, bindings }) {
    const kinds = bindings.map(({ writes }) => ({ type: writes ? "storage" : "read-only-storage" }));
    const layout = this.#layout(kinds);
    const tables = bindings.map(({ table }) =>
      table && this.filled(Uint8Array.from(atob(table), (x) => x.charCodeAt(0)), this.owned));
    const pipeline = await this.device.createComputePipelineAsync({
      layout: this.device.createPipelineLayout({ bindGroupLayouts: [first, layout] }),
      compute: { module, entryPoint: name },
    });
    this.kernels.set(name, { pipeline, layout, bindings, tables });
  }

  /** WebGPU itself would only log an error, and leave zeros in the results. */
  async #watching(work) {
    const kinds = ["validation", "out-of-memory", "internal"];
    for (const kind of kinds) this.device.pushErrorScope(kind);
    const [outcome] = await Promise.allSettled([work()]);
    const errors = await Promise.all(kinds.map(() => this.device.popErrorScope()));
    const error = errors.find(Boolean);
    if (outcome.status === "rejected") throw outcome.reason;
    if (error) throw new Error(`WebGPU failed: ${error.message}`);
    return outcome.value;
  }

  #layout(kinds) {
    const visibility = GPUShaderStage.COMPUTE;
    const entries = kinds.map((buffer, binding) => ({ binding, visibility, buffer }));
    return this.device.createBindGroupLayout({ entries });
  }

  group(layout, resources) {
    const entries = resources.map((resource, binding) => ({ binding, resource }));
    return this.device.createBindGroup({ layout, entries });
  }

  buffer(bytes, owner) {
    if (bytes > this.largest) {
      throw new Error(`a buffer of ${bytes} bytes is beyond the ${this.largest} that WebGPU binds`);
    }
    const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
    owner.push(this.device.createBuffer({ size: Math.max(wholeWords(bytes), 8), usage }));
    return owner.at(-1);
  }

  filled(bytes, owner) {
    const buffer = this.buffer(bytes.length, owner), whole = bytes.length - (bytes.length % 4);
    this.device.queue.writeBuffer(buffer, 0, bytes, 0, whole);
    if (whole < bytes.length) {
      this.device.queue.writeBuffer(buffer, whole, Uint8Array.of(...bytes.slice(whole), 0, 0, 0), 0, 4);
    }
    return buffer;
  }
}

/** One call's sizes and buffers, and the commands that it has not submitted yet. */
class Call {
  constructor(program) {
    Object.assign(this, { program, device: program.device, manifest: program.manifest });
    Object.assign(this, { sizes: new Map(), buffers: new Map(), numbers: [], launches: 0 });
    this.owned = []; // until the call ends
    this.spent = []; // until the next submission
  }

  async run(inputs) {
    try {
      this.#allocate(this.#accept(inputs));
      const given = new Map(this.buffers);
      await this.#follow(this.manifest.program.length ? this.manifest.program : this.#inOrder());
      await this.#checkStatus();
      const results = this.manifest.outputs.map(async (output, at) => {
        const key = "donor" in output ? `input ${output.donor}` : `output ${at}`;
        const buffer = (output.allocated ? this.buffers : given).get(key);
        const data = new ARRAYS[output.element](await this.#read(buffer, this.#number(output.bytes)));
        return [output.name, { data, shape: output.shape.map((size) => this.#number(size)) }];
      });
      return Object.fromEntries(await Promise.all(results));
    } finally {
      for (const buffer of [...this.owned, ...this.spent]) buffer.destroy();
    }
  }

  #inOrder() {
    return this.manifest.launches.map((_, launch) => ({ launch }));
  }

  // Sizes

  #value(size) {
    if (typeof size === "string") return this.sizes.get(size);
    return size.op ? size.args.map((x) => this.#value(x)).reduce(OPS[size.op]) : BigInt(size);
  }

  #number(size) {
    return Number(this.#value(size));
  }

  #failure(guard) {
    const [left, right] = [this.#value(guard.left), this.#value(guard.right)];
    if (guard.relation === "eq" ? left === right : left >= right) return null;
    const relation = guard.relation === "eq" ? "==" : ">=";
    return new Error(`${guard.message}: ${left} ${relation} ${right} does not hold`);
  }

  /** Checks the arguments, takes the sizes from them, and gives them in the inputs' order. */
  #accept(inputs) {
    const declared = this.manifest.inputs;
    for (const name of Object.keys(inputs)) {
      if (!declared.some((x) => x.name === name)) throw new Error(`there is no input '${name}'`);
    }
    const given = declared.map(({ name, element, shape: { length: rank } }) => {
      if (!Object.hasOwn(inputs, name)) throw new Error(`the input '${name}' is missing`);
      const { data, shape } = inputs[name] ?? {};
      if (!(data instanceof ARRAYS[element])) {
        throw new Error(`the data of '${name}' must be a ${ARRAYS[element].name}`);
      }
      if (shape?.length !== rank || !shape.every((x) => Number.isSafeInteger(x) && x >= 0)) {
        throw new Error(`the shape of '${name}' must list ${rank} sizes`);
      }
      const count = shape.reduce((a, b) => a * b, element.startsWith("complex") ? 2 : 1);
      if (data.length !== count) {
        throw new Error(`'${name}' has ${data.length} numbers, and its shape needs ${count}`);
      }
      return { data, shape };
    });
    for (const { name, input, axis, value } of this.manifest.sizes) {
      const seen = () => (axis === null ? given[input].data[0] : BigInt(given[input].shape[axis]));
      this.sizes.set(name, value === undefined ? seen() : this.#value(value));
    }
    for (const guard of this.manifest.guards) {
      const failure = this.#failure(guard);
      if (failure) throw failure;
    }
    return given;
  }

  // Memory

  /** A kernel cannot bind one buffer both to read and to write, so each slot has its own. */
  #allocate(given) {
    const { program, manifest, buffers, owned } = this;
    program.constants.forEach((buffer, at) => buffers.set(`constant ${at}`, buffer));
    given.forEach(({ data }, at) => {
      const bytes = new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
      buffers.set(`input ${at}`, program.filled(bytes, owned));
    });
    manifest.outputs.forEach((output, at) => {
      if ("donor" in output || output.allocated) return;
      buffers.set(`output ${at}`, program.buffer(this.#number(output.bytes), owned));
    });
    buffers.set("status 0", program.buffer(4, owned));
    const slots = new Map();
    manifest.workspace.tensors.forEach((tensor, at) => {
      const bytes = this.#number(tensor.bytes), place = bytes ? this.#number(tensor.offset) : ~at;
      const slot = slots.get(place) ?? { bytes, tensors: [] };
      slots.set(place, { bytes: Math.max(bytes, slot.bytes), tensors: [...slot.tensors, at] });
    });
    for (const { bytes, tensors } of slots.values()) {
      const buffer = program.buffer(bytes, owned);
      for (const at of tensors) buffers.set(`workspace ${at}`, buffer);
    }
  }

  #grow(key, bytes) {
    const old = this.buffers.get(key);
    if (old?.size >= bytes) return;
    if (old) this.spent.push(...this.owned.splice(this.owned.indexOf(old), 1));
    this.buffers.set(key, this.program.buffer(bytes, this.owned));
  }

  async #read(buffer, bytes) {
    if (!bytes) return new ArrayBuffer(0);
    const usage = GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST;
    const mapped = this.device.createBuffer({ size: wholeWords(bytes), usage });
    try {
      this.#outsidePass().copyBufferToBuffer(buffer, 0, mapped, 0, mapped.size);
      this.#submit();
      await mapped.mapAsync(GPUMapMode.READ);
      return mapped.getMappedRange().slice(0, bytes);
    } finally {
      mapped.destroy();
    }
  }

  /** What follows a fault is unspecified, and must not steer the call. */
  async #checked(pointer, Type) {
    await this.#checkStatus();
    return new Type(await this.#read(this.buffers.get(keyOf(pointer)), Type.BYTES_PER_ELEMENT))[0];
  }

  async #checkStatus() {
    const { faults } = this.manifest.status;
    if (!faults.length) return;
    const [status] = new Int32Array(await this.#read(this.buffers.get("status 0"), 4));
    if (!status) return;
    const fuller = await this.program.file("faults.json").then((x) => x.json()).catch(() => null);
    const details = fuller?.faults.find(({ code }) => code === status);
    if (!details) throw new Error(faults.find(({ code }) => code === status).message);
    const buffer = this.buffers.get(`workspace ${details.tensor}`);
    const words = new BigInt64Array(await this.#read(buffer, buffer.size));
    const spelled = ({ word, type }) => (type === "int64_t" ? words[word] : BigInt.asUintN(64, words[word]));
    throw new Error(details.message.map((x) => (typeof x === "string" ? x : spelled(x))).join(""));
  }

  // Instructions

  /** Gives whether it got to their end. */
  async #follow(instructions) {
    for (const each of instructions) {
      if ("launch" in each) {
        this.#launch(this.manifest.launches[each.launch]);
        if (++this.launches % LAUNCHES_PER_CHECK === 0) await this.#checkStatus();
      } else if ("repeat" in each) {
        const steps = each.steps === null ? Infinity : this.#value(each.steps);
        for (let step = 0n; step < steps; step++) {
          this.sizes.set(each.index, step);
          if (!(await this.#follow(each.repeat))) break;
        }
      } else if ("continue_if" in each) {
        if (!(await this.#checked(each.continue_if, Uint8Array))) return false;
      } else if ("if" in each) {
        await this.#follow((await this.#checked(each.if, Uint8Array)) ? each.then : each.else);
      } else if ("rotate" in each) {
        const keys = each.rotate.map(keyOf), held = keys.map((key) => this.buffers.get(key));
        keys.forEach((key, at) => this.buffers.set(key, held[(at + 1) % held.length]));
      } else if ("read" in each) {
        this.sizes.set(each.name, await this.#checked(each.read, BigInt64Array));
      } else if ("assign" in each) {
        const values = Object.entries(each.assign).map(([name, x]) => [name, this.#value(x)]);
        for (const [name, value] of values) this.sizes.set(name, value);
      } else if ("allocate" in each) {
        this.#grow(keyOf(each.allocate), this.#number(each.bytes));
      } else if (this.#failure(each.check)) {
        await this.#checkStatus(); // a bad index came first
        throw this.#failure(each.check);
      }
    }
    return true;
  }

  #launch(launch) {
    const groups = this.#number(launch.grid[0]);
    if (groups <= 0) return;
    if (groups > MOST_TASKS) {
      throw new Error(`${launch.kernel} needs ${groups} blocks, and a grid holds ${MOST_TASKS}`);
    }
    const { pipeline, layout, bindings, tables } = this.program.kernels.get(launch.kernel);
    const sizes = launch.arguments.filter((x) => "value" in x).map((x) => this.#value(x.value));
    const numbers = [0, groups, ...new Int32Array(BigInt64Array.from(sizes).buffer)];
    const copiesBack = [];
    const resources = bindings.map((binding, at) => {
      const tensors = binding.arguments.map((n) => this.buffers.get(keyOf(launch.arguments[n])));
      if (tensors.length < 2) return { buffer: tensors[0] ?? tables[at] };
      const shared = this.program.buffer(tensors.reduce((sum, x) => sum + x.size, 0), this.spent);
      let start = 0;
      for (const tensor of tensors) {
        numbers.push(start / 4);
        this.#outsidePass().copyBufferToBuffer(tensor, 0, shared, start, tensor.size);
        if (binding.writes) copiesBack.push([shared, start, tensor, 0, tensor.size]);
        start += tensor.size;
      }
      return { buffer: shared };
    });
    this.pass ??= this.#outsidePass().beginComputePass();
    this.pass.setPipeline(pipeline);
    this.pass.setBindGroup(0, this.program.launchGroup, [4 * this.numbers.length]);
    this.pass.setBindGroup(1, this.program.group(layout, resources));
    const rows = Math.ceil(groups / MOST_GROUPS); // the kernel leaves out the surplus
    this.pass.dispatchWorkgroups(Math.ceil(groups / rows), rows);
    for (const copy of copiesBack) this.#outsidePass().copyBufferToBuffer(...copy);
    while (numbers.length % NUMBERS_ALIGNMENT) numbers.push(0);
    if (this.numbers.push(...numbers) >= NUMBERS_ROOM) this.#submit();
  }

  #outsidePass() {
    this.pass?.end();
    this.pass = null;
    return (this.encoder ??= this.device.createCommandEncoder());
  }

  #submit() {
    this.device.queue.writeBuffer(this.program.uniform, 0, Int32Array.from(this.numbers));
    this.device.queue.submit([this.#outsidePass().finish()]);
    for (const buffer of this.spent) buffer.destroy();
    Object.assign(this, { encoder: null, numbers: [], spent: [] });
  }
}
