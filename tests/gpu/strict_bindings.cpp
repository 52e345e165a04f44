// The strict GPU in C, for tests/python/strict_torch.py. Nothing that these make is ever freed.

#include "tests/gpu/strict_gpu.hpp"

extern "C" paceline::Gpus* paceline_gpus_2();

namespace {

using paceline::Event;
using paceline::Stream;

paceline::GpuDevice& device() {
  static const auto opened = paceline_gpus_2()->open(0);
  return *opened;
}

}  // namespace

extern "C" {

void* strict_allocate(std::size_t bytes) {
  static auto* const all = new std::vector<paceline::Array<std::byte>>();
  return all->emplace_back(device().allocate<std::byte>(bytes)).data();
}

bool strict_holds(const void* address) { return paceline::test::is_strict_memory(address); }

Stream* strict_make_stream() { return device().make_stream().release(); }
void* strict_handle(Stream* stream) { return stream->handle(); }

void strict_give(Stream* stream, void (*work)(std::uint64_t), std::uint64_t number) {
  static_cast<paceline::test::StrictQueue*>(stream->handle())->give([work, number] { work(number); });
}

Event* strict_make_event() { return device().make_event().release(); }
void strict_record(Stream* stream, Event* event) { stream->record(*event); }
bool strict_has_fired(Event* event) { return event->has_fired(); }
void strict_follow(Stream* stream, Event* event, const char* what) { stream->follow(*event, what); }
void strict_wait(Event* event, const char* what) { event->wait(what); }
}
