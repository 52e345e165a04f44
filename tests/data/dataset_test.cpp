#include "data/readers/dataset.hpp"

#include <zlib.h>

#include <set>

#include "tests/data/loading.hpp"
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
    return error_of([&] { return load(scratch.path()); });
  }

  Scratch scratch;
  const std::string images = idx({2, 1, 2}, "\0\xFF\xFF\0"s);
};

TEST_F(DataFolder, IsReadAndMeasured) {
  const auto dataset = load(scratch.path());
  EXPECT_EQ(dataset.train.values.shape, (data::Shape{1, 2, 1}));
  EXPECT_THAT(dataset.schema.classes, ElementsAre("0", "1", "2", "3"));
  EXPECT_THAT(dataset.schema.normalisation.mean, ElementsAre(0.5));
  EXPECT_THAT(dataset.schema.normalisation.deviation, ElementsAre(0.5));
  EXPECT_THAT(values_of(dataset.train), ElementsAre(0, 255, 255, 0));
  EXPECT_THAT(dataset.train.labels, ElementsAre(0, 3));
}

TEST(HoldOut, HasItsShareOfEachClassAndLosesNoSample) {
  Scratch scratch;
  std::string text = "x,label\n";
  for (int row = 0; row < 1000; ++row) text += fmt::format("{},{}\n", row, row < 900 ? "a" : "b");
  const auto dataset = load({.path = scratch.write("rows.csv", text), .validation_share = 0.1});
  std::vector<float> all;
  for (const auto& [samples, size] : {std::pair(dataset.test, 200), {dataset.validation, 80}, {dataset.train, 720}}) {
    EXPECT_EQ(samples.size(), size);
    EXPECT_EQ(std::ranges::count(samples.labels, 1U), size / 10);
    std::ranges::copy(values_of(samples), std::back_inserter(all));
  }
  EXPECT_EQ(std::set(all.begin(), all.end()).size(), 1000U);
  double sum = 0;
  for (const float value : values_of(dataset.train)) sum += value;
  EXPECT_NEAR(dataset.schema.normalisation.mean.front(), sum / 720, 1e-9);
}

TEST_F(DataFolder, ValidationLeavesTheTestSetAlone) {
  const auto dataset = load({.path = scratch.path(), .validation_share = 0.5});
  EXPECT_EQ(dataset.train.size(), 1U);
  EXPECT_EQ(dataset.validation.size(), 1U);
  EXPECT_EQ(dataset.test.size(), 2U);
}

TEST_F(DataFolder, MayBeSavedAsPeopleDo) {
  const auto expected = values_of(load(scratch.path()).test);
  scratch.write("train-images-idx3-ubyte.gz", gzipped(images));  // Beside the unpacked one.
  scratch.write("._train-images-idx3-ubyte", "left by macOS");
  std::filesystem::remove(scratch.path() / "t10k-images-idx3-ubyte");
  // A browser may unpack a download and keep its name, or the reverse.
  for (const char* name : {"T10K-Images.idx3-ubyte", "emnist-test-images-idx3-ubyte.GZ"}) {
    for (const auto& content : {images, gzipped(images)}) {
      const auto path = scratch.write(name, content);
      EXPECT_EQ(values_of(load(scratch.path()).test), expected) << name;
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
  EXPECT_THAT(error_with(name, "\0\0\x0F\3"s), HasSubstr("type 0x0f"));
  EXPECT_THAT(error_with(name, idx({~0U, ~0U, ~0U}, "")), HasSubstr("limit of 2147483648 samples"));
  EXPECT_THAT(error_with(name, idx({0, 1, 2}, "")), HasSubstr("holds no data"));
  EXPECT_THAT(error_with(name, idx({1, 1, 2}, "ab")), HasSubstr("holds 1 samples, but"));
  EXPECT_THAT(error_with(name, idx({2, 2, 1}, "abcd")), HasSubstr("are 2x1x1, but those of"));
  EXPECT_THAT(error_with("other-t10k-images-idx3-ubyte", images), HasSubstr("there are both"));
  std::filesystem::remove(scratch.path() / "other-t10k-images-idx3-ubyte");
  std::filesystem::remove(scratch.path() / "train-labels-idx1-ubyte");
  EXPECT_THAT(error_with(name, images), HasSubstr("train-images-idx3-ubyte has no labels beside it"));
}

}  // namespace
}  // namespace paceline::test
