// Stands in for the NNAPI driver. Reads commands on stdin, runs networks through Arm NN, and writes dump directories.
//   layer net=NAME id=ID op=OP in=ID,ID ...     adds a layer to a description
//   capture dir=DIR net=NAME|file=MODEL ...     answers "ok ID=GUID ..." or "error WHY"
#include <armnn/ArmNN.hpp>
#include <armnn/profiling/common/include/ProfilingGuid.hpp>
#include <armnnDeserializer/IDeserializer.hpp>
#include <armnnSerializer/ISerializer.hpp>
#include <armnnTfLiteParser/ITfLiteParser.hpp>
#include <fstream>
#include <iostream>
#include <list>
#include <map>
#include <sstream>
using namespace armnn;
using std::string;
using std::vector;

struct Line {
  std::map<string, string> fields;

  bool has(const string& key) const { return fields.count(key); }

  string text(const string& key) const { return has(key) ? fields.at(key) : ""; }

  int whole(const string& key) const { return has(key) ? std::stoi(text(key)) : 0; }

  float real(const string& key) const { return has(key) ? std::stof(text(key)) : 0; }

  template <class T>
  vector<T> list(const string& key) const {
    vector<T> values;
    std::stringstream all(text(key));
    for (string word; getline(all, word, ',');) std::stringstream(word) >> values.emplace_back();
    return values;
  }
};

static std::list<vector<char>> buffers;  // Arm NN keeps pointers into these until a capture ends.

static const vector<char>& load(const string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot read " + path);
  return buffers.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
}

// Enumerations are given by Arm NN's own names for their values.
template <class E>
static E named(const string& name, const char* (*nameOf)(E)) {
  for (int value = 0; value < 32; ++value)
    if (name == nameOf(E(value))) return E(value);
  throw std::runtime_error("unknown name " + name);
}

static TensorInfo info(const Line& line) {
  static const std::map<string, DataType> types = {{"f32", DataType::Float32},
                                                   {"u8", DataType::QAsymmU8},
                                                   {"s8", DataType::QAsymmS8},
                                                   {"sym8", DataType::QSymmS8},
                                                   {"i32", DataType::Signed32}};
  auto shape = line.list<unsigned>("shape");
  auto scales = line.list<float>("scale");
  TensorInfo t(shape.size(), shape.data(), types.at(line.text("type")), scales.empty() ? 0 : scales[0],
               line.whole("zp"));
  if (scales.size() > 1) {
    t.SetQuantizationScales(scales);
    t.SetQuantizationDim(Optional<unsigned>(line.whole("qdim")));
  }
  t.SetConstant(line.text("op") == "const");
  return t;
}

template <class D>
static D nhwc(D d = {}) {
  d.m_DataLayout = DataLayout::NHWC;
  return d;
}

template <class D>
static D window(const Line& line) {
  D d = nhwc<D>();
  auto p = line.list<unsigned>("pad");
  d.m_PadTop = p[0];
  d.m_PadBottom = p[1];
  d.m_PadLeft = p[2];
  d.m_PadRight = p[3];
  d.m_StrideX = d.m_StrideY = line.whole("stride");
  return d;
}

template <class D>
static D convolution(const Line& line) {
  D d = window<D>(line);
  d.m_BiasEnabled = true;
  d.m_DilationX = d.m_DilationY = line.whole("dilation");
  return d;
}

static IConnectableLayer* add(INetwork& n, const Line& line, const vector<TensorShape>& inputs) {
  const string op = line.text("op"), fn = line.text("fn");
  const TensorInfo out = info(line);
  if (op == "input") return n.AddInputLayer(line.whole("bind"), ("Input_" + line.text("bind")).c_str());
  if (op == "output") return n.AddOutputLayer(line.whole("bind"), ("Output_" + line.text("bind")).c_str());
  if (op == "const") return n.AddConstantLayer(ConstTensor(out, load(line.text("data")).data()));
  if (op == "conv") return n.AddConvolution2dLayer(convolution<Convolution2dDescriptor>(line));
  if (op == "dw") return n.AddDepthwiseConvolution2dLayer(convolution<DepthwiseConvolution2dDescriptor>(line));
  if (op == "act")
    return n.AddActivationLayer({named(fn, GetActivationFunctionAsCString), line.real("a"), line.real("b")});
  if (op == "binary") return n.AddElementwiseBinaryLayer(named(fn, GetBinaryOperationAsCString));
  if (op == "unary") return n.AddElementwiseUnaryLayer(named(fn, GetUnaryOperationAsCString));
  if (op == "reshape") return n.AddReshapeLayer(out.GetShape());
  if (op == "softmax") return n.AddSoftmaxLayer({});
  if (op == "logsoftmax") return n.AddLogSoftmaxLayer({});
  if (op == "prelu") return n.AddPreluLayer();
  if (op == "matmul") return n.AddBatchMatMulLayer({});
  if (op == "floor") return n.AddFloorLayer();
  if (op == "mean") return n.AddMeanLayer({{1, 2}, true});
  if (op == "l2norm") return n.AddL2NormalizationLayer(nhwc<L2NormalizationDescriptor>());
  if (op == "instancenorm") return n.AddInstanceNormalizationLayer(nhwc<InstanceNormalizationDescriptor>());
  if (op == "transpose") return n.AddTransposeLayer(PermutationVector(line.list<unsigned>("axes").data(), 4));
  if (op == "concat")
    return n.AddConcatLayer(CreateDescriptorForConcatenation(inputs.begin(), inputs.end(), line.whole("axis")));
  if (op == "pad") return n.AddPadLayer({{{0, 0}, {1, 1}, {1, 1}, {0, 0}}, float(out.GetQuantizationOffset())});
  if (op == "batchtospace") return n.AddBatchToSpaceNdLayer(nhwc(BatchToSpaceNdDescriptor({2, 2}, {{0, 0}, {0, 0}})));
  if (op == "sum") {
    ReduceDescriptor d;
    d.m_ReduceOperation = ReduceOperation::Sum;
    d.m_vAxis = {1, 2};
    d.m_KeepDims = true;
    return n.AddReduceLayer(d);
  }
  if (op == "fc") {
    FullyConnectedDescriptor d;
    d.m_BiasEnabled = d.m_TransposeWeightMatrix = true;
    return n.AddFullyConnectedLayer(d);
  }
  if (op == "pool") {
    auto d = window<Pooling2dDescriptor>(line);
    d.m_PoolHeight = d.m_PoolWidth = line.whole("k");
    d.m_PoolType = named(fn, GetPoolingAlgorithmAsCString);
    return n.AddPooling2dLayer(d);
  }
  if (op == "resize") {
    auto d = nhwc<ResizeDescriptor>();
    d.m_Method = named(fn, GetResizeMethodAsCString);
    d.m_HalfPixelCenters = line.whole("half");
    d.m_AlignCorners = line.whole("align");
    d.m_TargetHeight = out.GetShape()[1];
    d.m_TargetWidth = out.GetShape()[2];
    return n.AddResizeLayer(d);
  }
  if (op == "split") {  // into two halves of the channels
    ViewsDescriptor d(2, 4);
    for (unsigned view = 0; view < 2; ++view) {
      for (unsigned axis = 0; axis < 4; ++axis) d.SetViewSize(view, axis, out.GetShape()[axis]);
      d.SetViewOriginCoord(view, 3, view * out.GetShape()[3]);
    }
    return n.AddSplitterLayer(d);
  }
  throw std::runtime_error("unknown op " + op);
}

static INetworkPtr build(const vector<Line>& lines, std::ostream& guids) {
  auto network = INetwork::Create();
  std::map<string, IOutputSlot*> slots;
  for (auto& line : lines) {
    auto inputs = line.list<string>("in");
    vector<TensorShape> shapes;
    for (auto& id : inputs) shapes.push_back(slots.at(id)->GetTensorInfo().GetShape());
    auto* layer = add(*network, line, shapes);
    if (line.has("backend")) layer->BackendSelectionHint(Optional<BackendId>(line.text("backend")));
    for (unsigned i = 0; i < inputs.size(); ++i) slots.at(inputs[i])->Connect(layer->GetInputSlot(i));
    for (unsigned i = 0; i < layer->GetNumOutputSlots(); ++i) {
      layer->GetOutputSlot(i).SetTensorInfo(info(line));
      slots[line.text("id") + (i ? ":1" : "")] = &layer->GetOutputSlot(i);
    }
    guids << ' ' << line.text("id") << '=' << uint64_t(layer->GetGuid());
  }
  return network;
}

static void dump(const string& path, const TensorInfo& t, const void* data) {
  std::ofstream out(path);
  const unsigned count = t.GetNumElements(), rank = t.GetNumDimensions();
  out << "# Number of elements " << count << "\n# Shape ";
  for (unsigned d = 0; d < rank; ++d) out << (d ? ',' : '[') << t.GetShape()[d];
  out << "]\nEach line contains the data of each of the elements of dimension0. "
         "In NCHW and NHWC, each line will be a batch\n\n";
  const unsigned perLine = rank == 1 ? count : count / t.GetShape()[0];
  for (unsigned i = 0; i < count; ++i) {
    if (t.GetDataType() == DataType::Float32)
      out << static_cast<const float*>(data)[i];
    else if (t.GetDataType() == DataType::QAsymmU8)
      out << +static_cast<const uint8_t*>(data)[i];
    else if (t.GetDataType() == DataType::Signed32)
      out << static_cast<const int32_t*>(data)[i];
    else if (t.GetDataType() == DataType::QSymmS16)
      out << static_cast<const int16_t*>(data)[i];
    else if (t.GetNumBytes() == count)
      out << +static_cast<const int8_t*>(data)[i];
    else
      throw std::runtime_error(string("cannot dump ") + GetDataTypeName(t.GetDataType()));
    out << ((i + 1) % perLine ? " " : " \n");
  }
  out << "\n";
}

// Finds the binding ids of a network's ends, in the order in which its file has them.
struct Ends : IStrategy {
  vector<int> inputs, outputs;

  void ExecuteStrategy(const IConnectableLayer* layer, const BaseDescriptor&, const vector<ConstTensor>&, const char*,
                       const LayerBindingId id) override {
    if (layer->GetType() == LayerType::Input) inputs.push_back(id);
    if (layer->GetType() == LayerType::Output) outputs.push_back(id);
  }
};

static string capture(const Line& line, const std::map<string, vector<Line>>& descriptions) {
  const string stem = line.text("dir") + "/0";
  std::ostringstream guids, unused;
  const string file = line.text("file");
  auto parser = armnnTfLiteParser::ITfLiteParser::Create();  // The network's constants are views of its memory.
  auto deserializer = armnnDeserializer::IDeserializer::Create();
  std::ifstream stream(file, std::ios::binary);
  auto network = file.empty()               ? build(descriptions.at(line.text("net")), guids)
                 : file.ends_with(".armnn") ? deserializer->CreateNetworkFromBinary(stream)
                                            : parser->CreateNetworkFromBinaryFile(file.c_str());
  Ends ends;
  network->ExecuteStrategy(ends);
  auto serializer = armnnSerializer::ISerializer::Create();
  serializer->Serialize(line.has("serialize") ? *build(descriptions.at(line.text("serialize")), unused) : *network);
  std::ofstream model(stem + "_network.armnn", std::ios::binary), dot(stem + "_networkgraph.dot");
  serializer->SaveSerializedToStream(model);

  const int profile = line.whole("profile");  // 2: with layer details
  OptimizerOptionsOpaque options;
  options.SetReduceFp32ToFp16(line.whole("fp16"));
  options.SetDebugEnabled(line.text("log") == "stdout");
  options.SetDebugToFileEnabled(line.text("log") == "files");
  options.SetProfilingEnabled(profile);
  vector<BackendId> backends;
  for (auto& name : line.list<string>("backends")) {
    backends.push_back(name);
    if (name != "CpuRef")
      options.AddModelOption(
          BackendOptions(name, {{"FastMathEnabled", bool(line.whole("fast"))}, {"NumberOfThreads", 1u}}));
  }
  IRuntime::CreationOptions creation;
  creation.m_DynamicBackendsPath = line.text("plugins");
  creation.m_EnableGpuProfiling = profile;
  auto runtime = IRuntime::Create(creation);
  auto optimized = Optimize(*network, backends, runtime->GetDeviceSpec(), options);
  optimized->SerializeToDot(dot);
  NetworkId id;
  string why;
  INetworkProperties properties(
      false, MemorySource::Undefined, MemorySource::Undefined, profile,
      profile == 2 ? ProfilingDetailsMethod::DetailsWithEvents : ProfilingDetailsMethod::Undefined);
  if (runtime->LoadNetwork(id, std::move(optimized), why, properties) != Status::Success) throw std::runtime_error(why);

  auto files = line.list<string>("inputs");
  std::ofstream raw(line.text("raw"), std::ios::binary);  // every output, unrounded
  for (size_t next = 0, request = 1; next < files.size(); ++request) {
    const string name = stem + "_" + std::to_string(request) + ".dump_";
    InputTensors inputs;
    OutputTensors outputs;
    for (int binding : ends.inputs) {
      auto t = runtime->GetInputTensorInfo(id, binding);
      t.SetConstant();
      if (next == files.size()) throw std::runtime_error("the inputs end in the middle of a request");
      auto& bytes = load(files.at(next++));
      if (bytes.size() != t.GetNumBytes())
        throw std::runtime_error("an input has " + std::to_string(bytes.size()) + " bytes, where the model takes " +
                                 std::to_string(t.GetNumBytes()) + " of " + GetDataTypeName(t.GetDataType()));
      auto* data = bytes.data();
      dump(name + "Input" + std::to_string(inputs.size()) + ".dump", t, data);
      inputs.push_back({binding, ConstTensor(t, data)});
    }
    for (int binding : ends.outputs) {
      auto t = runtime->GetOutputTensorInfo(id, binding);
      outputs.push_back({binding, Tensor(t, buffers.emplace_back(t.GetNumBytes()).data())});
    }
    if (runtime->EnqueueWorkload(id, inputs, outputs) != Status::Success)
      throw std::runtime_error("the inference failed");
    for (size_t i = 0; i < outputs.size(); ++i) {
      auto& t = outputs[i].second;
      dump(name + "Output" + std::to_string(i) + ".dump", t.GetInfo(), t.GetMemoryArea());
      raw.write(static_cast<const char*>(t.GetMemoryArea()), t.GetNumBytes());
    }
  }
  if (profile) {
    std::ofstream json(stem + "_profiling.json");
    runtime->GetProfiler(id)->Print(json);
  }
  runtime->GetProfiler(id)->EnableProfiling(false);
  runtime->UnloadNetwork(id);
  return guids.str();
}

int main() {
  std::map<string, vector<Line>> descriptions;
  std::ostream answers(std::cout.rdbuf());
  for (string text, command; getline(std::cin, text);) {
    Line line;
    std::stringstream words(text);
    words >> command;
    for (string word; words >> word;) line.fields[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
    if (command == "layer") {
      descriptions[line.text("net")].push_back(line);
      continue;
    }
    std::ofstream log;  // Debug layers print to std::cout
    if (line.text("log") == "stdout") log.open(line.text("dir") + "/layers.log");
    std::cout.rdbuf(log.rdbuf());
    string answer;
    try {
      answer = "ok" + capture(line, descriptions);
    } catch (const std::exception& error) {
      answer = string("error ") + error.what();
    }
    std::cout.rdbuf(answers.rdbuf());
    log.close();
    answers << answer.substr(0, answer.find('\n')) << std::endl;
    descriptions.clear();
    buffers.clear();
  }
}
