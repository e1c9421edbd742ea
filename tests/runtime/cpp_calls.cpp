// Does what each line of its input says with tcsched.hpp, and prints "ok" or the error. It waits only at the end, and
// then writes each result to LINE-NAME.bin, after its model has been destroyed.
//
//   load LIBRARY [WEIGHTS]
//   call MODEL STREAM [NAME DTYPE FILE RANK SIZE...]...
//   reset MODEL STREAM
#include <fstream>
#include <iostream>
#include <sstream>
#include <tcsched.hpp>

std::vector<std::unique_ptr<tcsched::Model>> models;
std::map<std::string, tcsched::Tensor> results;
cudaStream_t streams[2];

tcsched::Tensor read_tensor(std::istream& words) {
  std::string dtype, path;
  size_t rank;
  words >> dtype >> path >> rank;
  std::vector<int64_t> shape(rank);
  for (int64_t& size : shape) words >> size;
  std::ifstream file(path);
  const std::string bytes(std::istreambuf_iterator<char>(file), {});
  void* data;
  cudaMalloc(&data, bytes.size());
  cudaMemcpy(data, bytes.data(), bytes.size(), cudaMemcpyHostToDevice);
  return tcsched::view(data, shape, dtype);
}

void obey(std::istream& words, int line) {
  std::string verb, library, weights;
  words >> verb;
  if (verb == "load") {
    words >> library >> weights;
    return models.push_back(std::make_unique<tcsched::Model>(library, weights));
  }
  size_t model, stream;
  words >> model >> stream;
  if (verb == "reset") return models.at(model)->reset(streams[stream]);
  tcsched::Tensors inputs;
  for (std::string name; words >> name;) inputs[name] = read_tensor(words);
  for (const auto& [name, tensor] : (*models.at(model))(inputs, streams[stream]))
    results[std::to_string(line) + "-" + name + ".bin"] = tensor;
}

int main() {
  for (cudaStream_t& stream : streams) cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  std::string text;
  for (int line = 0; std::getline(std::cin, text); ++line) {
    try {
      std::istringstream words(text);
      obey(words, line);
      std::cout << "ok\n";
    } catch (const tcsched::Error& error) {
      std::string message = error.what();
      std::replace(message.begin(), message.end(), '\n', ' ');
      std::cout << message << "\n";
    }
  }
  // The mock driver runs only what is waited for, so this order shows a missing wait between the streams.
  if (cudaStreamSynchronize(streams[1]) || cudaStreamSynchronize(streams[0])) return 1;
  models.clear();
  for (const auto& [path, tensor] : results) {
    std::string bytes(tvm::ffi::GetDataSize(tensor), 0);
    cudaMemcpy(bytes.data(), tensor.data_ptr(), bytes.size(), cudaMemcpyDeviceToHost);
    std::ofstream(path) << bytes;
  }
  results.clear();
}
