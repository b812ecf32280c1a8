// A model folder's JSON files, and the tensors of its one safetensors file.
#pragma once

#include <tilefuse/tilefuse.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

inline std::string read_file(const std::filesystem::path& path) {
  std::string bytes(std::filesystem::file_size(path), '\0');
  if (!std::ifstream(path, std::ios::binary).read(bytes.data(), std::ssize(bytes)))
    throw std::runtime_error("cannot read " + path.string());
  return bytes;
}

inline nlohmann::json parse_json(std::string_view text, const std::filesystem::path& source) {
  nlohmann::json value = nlohmann::json::parse(text, nullptr, false);
  if (!value.is_object())
    throw std::runtime_error(source.string() + " has no valid JSON object in UTF-8");
  return value;
}

inline nlohmann::json read_json(const std::filesystem::path& path) {
  return parse_json(read_file(path), path);
}

class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& path) : bytes_(read_file(path)) {
    std::uint64_t length = 0;
    if (bytes_.size() >= 8) std::memcpy(&length, bytes_.data(), 8);
    if (bytes_.size() < 8 || length > bytes_.size() - 8)
      throw std::runtime_error(path.string() + " is no safetensors file");
    header_ = parse_json(std::string_view(bytes_).substr(8, length), path);
    data_ = std::string_view(bytes_).substr(8 + length);
  }

  bool has(const std::string& name) const { return header_.contains(name); }

  /// A view into the file's bytes.
  tilefuse::Tensor at(const std::string& name) const {
    using tilefuse::DType;
    const std::map<std::string, DType> types{
        {"F32", DType::kFloat32}, {"F16", DType::kFloat16}, {"BF16", DType::kBFloat16}};
    const nlohmann::json& entry = header_.at(name);
    if (!types.contains(entry.at("dtype")))
      throw std::runtime_error(name + " is not F32, F16 or BF16");
    const DType dtype = types.at(entry.at("dtype"));
    const std::vector<std::int64_t> shape = entry.at("shape");
    const std::size_t begin = entry.at("data_offsets").at(0);
    double end = tilefuse::dtype_size(dtype);
    for (const std::int64_t size : shape) end *= static_cast<double>(size);
    if (end + static_cast<double>(begin) > static_cast<double>(data_.size()))
      throw std::runtime_error("the file ends before " + name + " does");
    return tilefuse::Tensor::dense(data_.data() + begin, dtype, tilefuse::Dims(shape));
  }

 private:
  std::string bytes_;
  nlohmann::json header_;
  std::string_view data_;
};
