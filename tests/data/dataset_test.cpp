#include "data/dataset.hpp"

#include <zlib.h>

#include <numeric>

#include "data/batches.hpp"
#include "tests/support/expect_error.hpp"
#include "tests/support/scratch.hpp"

namespace paceline::test {
namespace {

using namespace std::string_literals;
using testing::ElementsAre;

std::string idx(std::initializer_list<std::uint32_t> shape, const std::string& values) {
  auto bytes = "\0\0\x08"s + static_cast<char>(shape.size());
  for (const auto extent : shape) {
    for (const int shift : {24, 16, 8, 0}) bytes += static_cast<char>(extent >> shift);
  }
  return bytes + values;
}

class DataFolder : public testing::Test {
 protected:
  DataFolder() {
    for (const std::string split : {"train", "t10k"}) {
      scratch.write(split + "-images-idx3-ubyte", images);
      scratch.write(split + "-labels-idx1-ubyte", idx({2}, "\0\3"s));
    }
  }

  std::string gzipped(const std::string& bytes) {
    const auto path = scratch.path() / "scratch";
    gzFile file = gzopen(path.c_str(), "wb");
    gzwrite(file, bytes.data(), static_cast<unsigned>(bytes.size()));
    gzclose(file);
    return read_file(path);
  }

  std::string error_with(const std::string& name, const std::string& content) {
    scratch.write(name, content);
    return error_of([&] { return data::load_dataset(scratch.path()); });
  }

  Scratch scratch;
  const std::string images = idx({2, 1, 2}, "\0\xFF\xFF\0"s);
};

TEST_F(DataFolder, IsReadAndMeasured) {
  const auto dataset = data::load_dataset(scratch.path());
  EXPECT_EQ(dataset.width, 2U);
  EXPECT_EQ(dataset.classes, 4U);
  EXPECT_DOUBLE_EQ(dataset.mean, 0.5);
  EXPECT_DOUBLE_EQ(dataset.deviation, 0.5);
  std::array<std::uint8_t, 2> pixels{};
  std::array<std::uint32_t, 1> label{};
  data::gather(dataset, dataset.train, {{1}}, {}, pixels, label);
  EXPECT_THAT(pixels, ElementsAre(255, 0));
  EXPECT_THAT(label, ElementsAre(3));
}

TEST(Validation, IsTakenFromEachClassOfTheTrainingSetAlone) {
  const auto whole = data::load_dataset("/usr/share/datasets/fashion-mnist");
  const auto split = data::load_dataset("/usr/share/datasets/fashion-mnist", 0.05);
  EXPECT_EQ(split.test.pixels, whole.test.pixels);
  for (std::uint32_t label = 0; label < 10; ++label) {
    EXPECT_EQ(std::ranges::count(split.validation.labels, label), 300);
    EXPECT_EQ(std::ranges::count(split.train.labels, label), 5700);
  }
  const auto sum = [](const data::Samples& samples) {
    return std::accumulate(samples.pixels.begin(), samples.pixels.end(), std::uint64_t{0});
  };
  EXPECT_EQ(sum(split.train) + sum(split.validation), sum(whole.train));
}

TEST_F(DataFolder, MayBeSavedAsPeopleDo) {
  const auto expected = data::load_dataset(scratch.path()).test.pixels;
  scratch.write("train-images-idx3-ubyte.gz", gzipped(images));  // Beside the unpacked one.
  scratch.write("._train-images-idx3-ubyte", "left by macOS");
  std::filesystem::remove(scratch.path() / "t10k-images-idx3-ubyte");
  // A browser may unpack a download and keep its name, or the reverse.
  for (const char* name : {"T10K-Images.idx3-ubyte", "emnist-test-images-idx3-ubyte.GZ"}) {
    for (const auto& content : {images, gzipped(images)}) {
      const auto path = scratch.write(name, content);
      EXPECT_EQ(data::load_dataset(scratch.path()).test.pixels, expected) << name;
      std::filesystem::remove(path);
    }
  }
}

TEST_F(DataFolder, EveryTruncationIsNamed) {
  for (const auto& whole : {images, gzipped(images)}) {
    for (std::size_t size = 0; size < whole.size(); ++size) {
      EXPECT_THAT(error_with("train-images-idx3-ubyte", whole.substr(0, size)),
                  HasSubstr("train-images-idx3-ubyte is truncated"))
          << size << " of " << whole.size();
    }
  }
}

TEST_F(DataFolder, OtherDamageIsNamed) {
  const std::string name = "t10k-images-idx3-ubyte";
  auto flipped = gzipped(images);
  flipped[flipped.size() - 6] ^= 1;  // In the checksum.
  EXPECT_THAT(error_with(name, flipped), HasSubstr(name + " is damaged"));
  EXPECT_THAT(error_with(name, images + "x"), HasSubstr("longer than its header"));
  EXPECT_THAT(error_with(name, "<html>404</html>"), HasSubstr("not an IDX file"));
  EXPECT_THAT(error_with(name, "\0\0\x0D\3"s), HasSubstr("type 0x0d"));
  EXPECT_THAT(error_with(name, idx({~0U, ~0U, ~0U}, "")), HasSubstr("limit of 16 GiB"));
  EXPECT_THAT(error_with(name, idx({0, 1, 2}, "")), HasSubstr("holds no data"));
  EXPECT_THAT(error_with(name, idx({1, 1, 2}, "ab")), HasSubstr("holds 1 images, but"));
  EXPECT_THAT(error_with(name, idx({2, 2, 1}, "abcd")), HasSubstr("are 2x1x1, but those of"));
  EXPECT_THAT(error_with("other-t10k-images-idx3-ubyte", images), HasSubstr("holds both"));
  std::filesystem::remove(scratch.path() / "train-labels-idx1-ubyte");
  EXPECT_THAT(error_with(name, images), HasSubstr("has no file train-labels-idx1-ubyte"));
}

}  // namespace
}  // namespace paceline::test
