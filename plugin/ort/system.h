// What differs between operating systems.
#pragma once

#ifdef _WIN32
#define GLUFUSE_EXPORT extern "C" __declspec(dllexport)
#else
#define GLUFUSE_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace glufuse::ort {

// Keeps the library in memory. ONNX Runtime unloads it when a session's options are released, but
// goes on using its ops.
void StayLoaded();

}  // namespace glufuse::ort
