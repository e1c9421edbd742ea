// Loads the classifier that serve_from_cpp.py compiles, and calls it on a stream.
//
//   c++ -O2 serve_from_cpp.cpp $(tcsched cpp) -o classify
//   ./classify classifier.so [classifier.safetensors]
#include <cmath>
#include <cstdio>
#include <tcsched.hpp>
#include <vector>

constexpr int kRows = 3, kFeatures = 64;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

void classify(const char* library, const char* weights) {
  // 1. Load once. This verifies the library, and puts the weights on the GPU.
  tcsched::Model model(library, weights);

  // 2. The stream and the input's memory are your own.
  std::vector<float> features(kRows * kFeatures);
  for (size_t index = 0; index < features.size(); ++index) features[index] = std::sin(index);
  const size_t input_bytes = features.size() * sizeof(float);
  cudaStream_t stream;
  void* on_gpu;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  check(cudaMalloc(&on_gpu, input_bytes));
  check(cudaMemcpyAsync(on_gpu, features.data(), input_bytes, cudaMemcpyHostToDevice, stream));

  // 3. Inputs and outputs go by the model's own names. The call only enqueues work.
  tcsched::Tensors outputs = model({{"features", tcsched::view(on_gpu, {kRows, kFeatures}, "float32")}}, stream);
  const tcsched::Tensor& logits = outputs.at("logits");

  std::vector<float> values(logits.numel());
  check(
      cudaMemcpyAsync(values.data(), logits.data_ptr(), values.size() * sizeof(float), cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
  std::printf("logits:");
  for (float value : values) std::printf(" %.4f", value);
  std::printf("\n");

  // 4. A wrong shape is an error, and the model stays usable.
  try {
    model({{"features", tcsched::view(on_gpu, {kRows, kFeatures / 2}, "float32")}}, stream);
  } catch (const tcsched::Error& error) {
    std::printf("refused: %s\n", error.what());
  }
  check(cudaFree(on_gpu));
  check(cudaStreamDestroy(stream));
}

int main(int argc, char** argv) {
  try {
    if (argc < 2) throw std::runtime_error("usage: classify LIBRARY [WEIGHTS]");
    classify(argv[1], argc > 2 ? argv[2] : "");
  } catch (const std::runtime_error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
