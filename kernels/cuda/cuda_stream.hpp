#pragma once

#include "kernels/device.hpp"

/// Each takes the index of its GPU.
namespace paceline::cuda {

[[nodiscard]] std::unique_ptr<Event> make_event(int gpu);
[[nodiscard]] std::unique_ptr<Stream> make_stream(int gpu);
[[nodiscard]] std::unique_ptr<Stream> borrow_stream(int gpu, void* handle);

}  // namespace paceline::cuda
