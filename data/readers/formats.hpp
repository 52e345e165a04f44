#pragma once

#include "data/readers/collector.hpp"
#include "data/readers/sources.hpp"

/// A reader for each format. All throw Error, naming the file and the row.
namespace paceline::data {

void read_arrays(const Source& source, Collector& to);
void read_cifar(const Source& source, Collector& to);
void read_csv(const Source& source, Collector& to);
void read_images(const Source& source, Collector& to);
void read_libsvm(const Source& source, Collector& to);

/// Whether its first lines are those of a LIBSVM file.
[[nodiscard]] bool looks_like_libsvm(const Entry& entry);

}  // namespace paceline::data
