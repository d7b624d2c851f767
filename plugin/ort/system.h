// What differs between operating systems.
#pragma once

#ifdef _WIN32
#define GLUFUSE_EXPORT extern "C" __declspec(dllexport)
#else
#define GLUFUSE_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace glufuse::ort {

// ONNX Runtime unloads the library with a session's options, but keeps its ops.
void StayLoaded();

}  // namespace glufuse::ort
