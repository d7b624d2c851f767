// Runs an optimized model from C: one float32 input, here all ones, and one float32 output.
//   run_model MODEL LIBRARY INPUT_NAME OUTPUT_NAME SIZE...
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>

static const OrtApi* ort;

static void check(OrtStatus* status) {
  if (!status) return;
  fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
  exit(1);
}

static size_t elements(OrtValue* tensor, float** data) {
  OrtTensorTypeAndShapeInfo* info;
  size_t count;
  check(ort->GetTensorTypeAndShape(tensor, &info));
  check(ort->GetTensorShapeElementCount(info, &count));
  ort->ReleaseTensorTypeAndShapeInfo(info);
  check(ort->GetTensorMutableData(tensor, (void**)data));
  return count;
}

int main(int argc, char** argv) {
  int64_t shape[8];
  const int rank = argc - 5;
  if (rank < 1 || rank > 8) {
    fprintf(stderr, "usage: %s MODEL LIBRARY INPUT_NAME OUTPUT_NAME SIZE...\n", argv[0]);
    return 2;
  }
  for (int axis = 0; axis < rank; ++axis) shape[axis] = atoll(argv[5 + axis]);

  ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  OrtEnv* environment;
  OrtSessionOptions* options;
  OrtSession* session;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "run_model", &environment));
  check(ort->CreateSessionOptions(&options));
  check(ort->RegisterCustomOpsLibrary_V2(options, argv[2]));  // all that glufuse needs
  check(ort->CreateSession(environment, argv[1], options, &session));

  OrtAllocator* allocator;
  OrtValue *input, *output = NULL;
  float* data;
  check(ort->GetAllocatorWithDefaultOptions(&allocator));
  check(ort->CreateTensorAsOrtValue(allocator, shape, (size_t)rank,
                                    ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &input));
  for (size_t i = 0, count = elements(input, &data); i < count; ++i) data[i] = 1;
  const char *input_name = argv[3], *output_name = argv[4];
  const OrtValue* inputs[] = {input};
  check(ort->Run(session, NULL, &input_name, inputs, 1, &output_name, 1, &output));
  for (size_t i = 0, count = elements(output, &data); i < count; ++i) printf("%.9g\n", data[i]);

  ort->ReleaseValue(output);
  ort->ReleaseValue(input);
  ort->ReleaseSession(session);
  ort->ReleaseSessionOptions(options);
  ort->ReleaseEnv(environment);
  return 0;
}
