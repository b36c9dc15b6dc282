// Calls a program that `tensmith emit` wrote, once, through the CUDA driver API.
//
//   cuda_host BUNDLE RESULTS [FILE SHAPE]...
//
// Each input, in the manifest's order, is a file of raw row-major elements and a shape such as
// 2x3, or - for rank 0. Output i is written to RESULTS/output<i>.bin in the same form.

#include <charconv>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>
#include <vector>

#include "driver.hpp"
#include "sizes.hpp"

namespace {

namespace fs = std::filesystem;
using std::string;

struct Input {
  string bytes;
  std::vector<int64_t> shape;
};

// The addresses of each kind of buffer that a launch can name.
using Addresses = std::map<string, std::vector<CUdeviceptr>>;

void require(bool holds, const string &message) {
  if (!holds) throw std::runtime_error(message);
}

string read_file(const fs::path &path) {
  std::ifstream file(path, std::ios::binary);
  require(file.is_open(), "cannot read " + path.string());
  return {std::istreambuf_iterator<char>(file), {}};
}

std::vector<int64_t> parse_shape(const string &text) {
  std::vector<int64_t> shape;
  std::istringstream parts(text == "-" ? "" : text + "x");
  for (string part; std::getline(parts, part, 'x');) {
    int64_t extent = -1;
    const char *end = part.data() + part.size();
    require(std::from_chars(part.data(), end, extent).ptr == end && extent >= 0,
            "'" + text + "' is not a shape such as 2x3");
    shape.push_back(extent);
  }
  return shape;
}

int64_t value_of(const Input &input, const json &declared) {
  int64_t value;
  require(input.bytes.size() == sizeof value, declared.at("name").dump() + " needs 8 bytes");
  std::memcpy(&value, input.bytes.data(), sizeof value);
  return value;
}

// The names in an expression, with their values.
void add_names(const json &expression, const Sizes &sizes, std::map<string, int64_t> &found) {
  if (expression.is_string()) found[expression] = sizes(expression);
  if (expression.is_object())
    for (const json &argument : expression.at("args")) add_names(argument, sizes, found);
}

void check_guard(const json &guard, const Sizes &sizes) {
  int64_t left = sizes(guard.at("left")), right = sizes(guard.at("right"));
  if (guard.at("relation") == "eq" ? left == right : left >= right) return;
  std::map<string, int64_t> names;
  for (const char *side : {"left", "right"}) add_names(guard.at(side), sizes, names);
  string message = "a guard fails: " + guard.at("message").get<string>();
  for (const auto &[name, value] : names) message += ", " + name + " = " + std::to_string(value);
  require(false, message);
}

// Derives the sizes from the inputs, and checks all that the kernels rely on.
Sizes bind_sizes(const json &manifest, const std::vector<Input> &inputs) {
  const json &declared = manifest.at("inputs");
  require(inputs.size() == declared.size(),
          "the program takes " + std::to_string(declared.size()) + " inputs");
  for (size_t at = 0; at < inputs.size(); at++) {
    size_t rank = declared[at].at("shape").size();
    require(inputs[at].shape.size() == rank,
            declared[at].at("name").dump() + " has rank " + std::to_string(rank));
  }
  Sizes sizes;
  for (const json &size : manifest.at("sizes")) {
    int64_t value;
    if (size.contains("value")) {
      value = sizes(size["value"]);
    } else {
      size_t at = size.at("input");
      value = size.at("axis").is_null() ? value_of(inputs.at(at), declared[at])
                                        : inputs.at(at).shape.at(size["axis"]);
    }
    sizes.named[size.at("name")] = value;
  }
  for (const json &guard : manifest.at("guards")) check_guard(guard, sizes);
  for (size_t at = 0; at < inputs.size(); at++) {
    size_t bytes = sizes(declared[at].at("bytes"));
    require(inputs[at].bytes.size() == bytes,
            declared[at].at("name").dump() + " needs " + std::to_string(bytes) + " bytes");
  }
  return sizes;
}

// Owns the context, and with it the module and all device memory.
struct Gpu {
  CUdevice device;

  Gpu() {
    CUcontext context;
    CU(cuInit, 0);
    CU(cuDeviceGet, &device, 0);
    CU(cuDevicePrimaryCtxRetain, &context, device);
    CU(cuCtxSetCurrent, context);
  }
  Gpu(const Gpu &) = delete;
  ~Gpu() { CU_FUNCTION(cuDevicePrimaryCtxRelease)(device); }
};

// The driver aligns to 256 bytes, which meets every `alignment`, and refuses a size of 0.
CUdeviceptr allocate(int64_t bytes) {
  CUdeviceptr address;
  CU(cuMemAlloc, &address, std::max<int64_t>(bytes, 1));
  return address;
}

CUdeviceptr upload(const string &bytes) {
  CUdeviceptr address = allocate(bytes.size());
  if (!bytes.empty()) CU(cuMemcpyHtoD, address, bytes.data(), bytes.size());
  return address;
}

Addresses place(const json &manifest, const Sizes &sizes, const std::vector<Input> &inputs,
                const string &constants) {
  std::map<string, CUdeviceptr> bases{{"constants", upload(constants)}};
  for (const char *region : {"workspace", "status"})
    bases[region] = allocate(sizes(manifest.at(region).at("bytes")));
  for (const string region : manifest.at("zero"))
    CU(cuMemsetD8, bases.at(region), 0, sizes(manifest.at(region).at("bytes")));

  Addresses addresses{{"status", {bases["status"]}}};
  for (const Input &input : inputs) addresses["input"].push_back(upload(input.bytes));
  for (const json &output : manifest.at("outputs"))
    addresses["output"].push_back(output.contains("donor")       ? addresses["input"].at(output["donor"])
                                  : output.contains("allocated") ? 0
                                                                 : allocate(sizes(output.at("bytes"))));
  for (const json &tensor : manifest.at("constants").at("tensors"))
    addresses["constant"].push_back(bases["constants"] + sizes(tensor.at("offset")));
  for (const json &tensor : manifest.at("workspace").at("tensors"))
    addresses["workspace"].push_back(bases["workspace"] + sizes(tensor.at("offset")));
  return addresses;
}

void launch(CUmodule module, const json &step, const Sizes &sizes, const Addresses &addresses) {
  string name = step.at("kernel");
  int64_t grid[3], block[3];
  for (int axis = 0; axis < 3; axis++) {
    grid[axis] = sizes(step.at("grid").at(axis));
    block[axis] = sizes(step.at("block").at(axis));
    if (grid[axis] <= 0) return;
    require(grid[axis] <= INT32_MAX, name + " needs more blocks than a grid holds");
  }
  // Both parameter types, void* and int64_t, are 8 bytes wide.
  std::vector<uint64_t> values;
  for (const json &argument : step.at("arguments"))
    values.push_back(argument.contains("value")
                         ? sizes(argument["value"])
                         : addresses.at(argument.at("buffer")).at(argument.at("index")));
  std::vector<void *> parameters;
  for (uint64_t &value : values) parameters.push_back(&value);

  CUfunction kernel;
  CU(cuModuleGetFunction, &kernel, module, name.c_str());
  int64_t shared = sizes(step.at("dynamic_shared_bytes"));
  if (shared > 0)  // beyond 48 KiB, a kernel has to ask
    CU(cuFuncSetAttribute, kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared);
  CU(cuLaunchKernel, kernel, grid[0], grid[1], grid[2], block[0], block[1], block[2], shared,
     nullptr, parameters.data(), nullptr);
}

// Without a file that this host can read, the manifest's own messages serve.
json read_details(const fs::path &path) {
  if (!fs::exists(path)) return json::array();
  const json file = json::parse(read_file(path));
  return file.at("version") == 1 ? file.at("faults") : json::array();
}

// An entry of faults.json, with the numbers that the kernel left.
string explained(const json &details, const Addresses &addresses) {
  const CUdeviceptr words = addresses.at("workspace").at(details.at("tensor"));
  string message;
  for (const json &piece : details.at("message")) {
    if (piece.is_string()) {
      message += piece.get<string>();
      continue;
    }
    int64_t word;
    CU(cuMemcpyDtoH, &word, words + sizeof word * piece.at("word").get<size_t>(), sizeof word);
    message += piece.at("type") == "int64_t" ? std::to_string(word) : std::to_string(uint64_t(word));
  }
  return message;
}

// A copy to the host waits for the launches, and reports their errors.
void check_status(const json &manifest, const Addresses &addresses) {
  int32_t status;
  CU(cuMemcpyDtoH, &status, addresses.at("status")[0], sizeof status);
  for (const json &details : manifest.at("details"))
    if (details.at("code") == status) require(false, explained(details, addresses));
  for (const json &fault : manifest.at("status").at("faults"))
    require(fault.at("code") != status, fault.at("message"));
  require(status == 0, "unknown status " + std::to_string(status));
}

// Version 2 has no `program`. It is the launches from `at` to before `stop`, with the loops from
// `next` to before `end`.
json from_ranges(const json &loops, size_t at, size_t stop, size_t next, size_t end) {
  json program = json::array();
  while (at < stop || next < end) {
    if (next == end || at < loops.at(next).at("start")) {
      program.push_back({{"launch", at++}});
      continue;
    }
    const json &loop = loops.at(next++);
    const size_t inner = loop.at("inner");
    json body = from_ranges(loops, at, loop.at("stop"), next, next + inner);
    for (const json &rotation : loop.at("rotations")) {
      json buffers;
      for (const json &index : rotation) buffers.push_back({{"buffer", "workspace"}, {"index", index}});
      body.push_back({{"rotate", buffers}});
    }
    program.push_back({{"read", loop.at("count")}, {"name", "$steps"}});
    program.push_back({{"repeat", body}, {"index", nullptr}, {"steps", "$steps"}});
    at = loop.at("stop");
    next += inner;
  }
  return program;
}

struct Call {
  const json &manifest;
  CUmodule module;
  Sizes &sizes;
  Addresses &addresses;

  CUdeviceptr &address(const json &pointer) {
    std::vector<CUdeviceptr> &all = addresses[pointer.at("buffer")];
    const size_t index = pointer.at("index");
    if (pointer.at("buffer") == "heap" && index >= all.size()) all.resize(index + 1);
    return all.at(index);
  }

  template <typename Number>
  Number read(const json &pointer) {
    Number number;
    check_status(manifest, addresses);
    CU(cuMemcpyDtoH, &number, address(pointer), sizeof number);
    return number;
  }

  void repeat(const json &loop) {
    const int64_t steps = loop.at("steps").is_null() ? INT64_MAX : sizes(loop["steps"]);
    for (int64_t step = 0; step < steps; step++) {
      if (!loop.at("index").is_null()) sizes.named[loop["index"]] = step;
      if (!follow(loop["repeat"])) return;
    }
  }

  // Whether it got to the end.
  bool follow(const json &program) {
    for (const json &step : program) {
      if (step.contains("launch")) {
        launch(module, manifest.at("launches").at(step["launch"].get<size_t>()), sizes, addresses);
      } else if (step.contains("repeat")) {
        repeat(step);
      } else if (step.contains("continue_if")) {
        if (!read<uint8_t>(step["continue_if"])) return false;
      } else if (step.contains("if")) {
        follow(step.at(read<uint8_t>(step["if"]) ? "then" : "else"));
      } else if (step.contains("rotate")) {
        const json &buffers = step["rotate"];
        for (const json &buffer : buffers) address(buffer);  // no reference moves after this
        for (size_t i = 1; i < buffers.size(); i++)
          std::swap(address(buffers[i - 1]), address(buffers[i]));
      } else if (step.contains("read")) {
        sizes.named[step.at("name")] = read<int64_t>(step["read"]);
      } else if (step.contains("assign")) {
        const Sizes before = sizes;
        for (const auto &[name, value] : step["assign"].items()) sizes.named[name] = before(value);
      } else if (step.contains("allocate")) {
        CUdeviceptr &block = address(step["allocate"]);
        check_status(manifest, addresses);  // it waits for the block's last reader
        if (block) CU(cuMemFree, block);
        block = allocate(sizes(step.at("bytes")));
      } else {
        check_guard(step.at("check"), sizes);
      }
    }
    return true;
  }
};

void save(const json &output, const Sizes &sizes, CUdeviceptr address, const fs::path &path) {
  string bytes(sizes(output.at("bytes")), '\0'), shape;
  if (!bytes.empty()) CU(cuMemcpyDtoH, bytes.data(), address, bytes.size());
  std::ofstream file(path, std::ios::binary);
  require(file.write(bytes.data(), bytes.size()).flush().good(), "cannot write " + path.string());
  for (const json &extent : output.at("shape")) shape += std::to_string(sizes(extent)) + "x";
  std::cout << output.at("name").get<string>() << ": tensor<" << shape
            << output.at("element").get<string>() << "> in " << path.string() << "\n";
}

void run(const fs::path &bundle, const fs::path &results, const std::vector<Input> &inputs) {
  json manifest = json::parse(read_file(bundle / "launch.json"));
  manifest["details"] = read_details(bundle / "faults.json");
  const json &version = manifest.at("version");
  require(version == 2 || version == 3, "this host reads versions 2 and 3 of launch.json");
  Sizes sizes = bind_sizes(manifest, inputs);
  const string ptx = read_file(bundle / manifest.at("files").at("ptx").get<string>());
  const string constants = read_file(bundle / manifest.at("files").at("constants").get<string>());
  require(manifest.at("constants").at("bytes") == constants.size(),
          "the constants file is not the one that launch.json describes");

  Gpu gpu;
  CUmodule module;
  CU(cuModuleLoadData, &module, ptx.c_str());
  Addresses addresses = place(manifest, sizes, inputs, constants);
  const json loops = manifest.value("loops", json::array());
  const size_t launches = manifest.at("launches").size();
  Call{manifest, module, sizes, addresses}.follow(
      version == 2 ? from_ranges(loops, 0, launches, 0, loops.size()) : manifest.at("program"));
  check_status(manifest, addresses);

  fs::create_directories(results);
  const json &outputs = manifest.at("outputs");
  for (size_t at = 0; at < outputs.size(); at++)
    save(outputs[at], sizes, addresses.at("output")[at],
         results / ("output" + std::to_string(at) + ".bin"));
}

}  // namespace

int main(int argc, char **argv) {
  if (argc < 3 || argc % 2 == 0) {
    std::cerr << "usage: cuda_host BUNDLE RESULTS [FILE SHAPE]...\n";
    return 2;
  }
  try {
    std::vector<Input> inputs;
    for (int at = 3; at < argc; at += 2)
      inputs.push_back({read_file(argv[at]), parse_shape(argv[at + 1])});
    run(argv[1], argv[2], inputs);
  } catch (const std::exception &error) {
    std::cerr << "cuda_host: " << error.what() << "\n";
    return 1;
  }
}
