// Byte-level BPE, as in SmolLM2. Every character outside ASCII counts as a letter, so other
// scripts' punctuation may be cut into other tokens than the model's own tokenizer would give.
#pragma once

#include <regex>
#include <unordered_map>

#include "files.h"

class Tokenizer {
 public:
  explicit Tokenizer(const nlohmann::json& description) {
    // The vocabulary spells each byte as one printable character.
    std::unordered_map<std::string, char> bytes;
    for (int byte = 0, spare = 256; byte < 256; ++byte) {
      const bool is_printable = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
      const int code = is_printable ? byte : spare++;
      const std::string wide{static_cast<char>(0xc0 | code >> 6),
                             static_cast<char>(0x80 | (code & 63))};
      bytes[code < 128 ? std::string(1, static_cast<char>(code)) : wide] = static_cast<char>(byte);
    }
    const auto plain = [&](const std::string& spelled) {
      std::string text;
      for (std::size_t i = 0; i < spelled.size(); i += (spelled[i] & 0x80) != 0 ? 2 : 1)
        text += bytes.at(spelled.substr(i, (spelled[i] & 0x80) != 0 ? 2 : 1));
      return text;
    };
    for (const auto& entry : description.at("model").at("vocab").items())
      ids_[texts_[entry.value()] = plain(entry.key())] = entry.value();
    for (const nlohmann::json& merge : description.at("model").at("merges")) {
      const std::string both = merge.is_string()
                                   ? std::string(merge)
                                   : std::string(merge.at(0)) + " " + std::string(merge.at(1));
      const std::size_t space = both.find(' ');
      ranks_.emplace(std::pair(plain(both.substr(0, space)), plain(both.substr(space + 1))),
                     ranks_.size());
    }
  }

  std::vector<int> encode(const std::string& text) const {
    static const std::regex words(
        R"('(?:[sdmt]|ll|ve|re)| ?[^\x00-\x40\x5b-\x60\x7b-\x7f]+|\d| ?[!-/:-@\[-`{-~]+|\s+(?![^\s\d])|[\s\S])");
    std::vector<int> ids;
    for (std::sregex_iterator word(text.begin(), text.end(), words), end; word != end; ++word) {
      for (const std::string& part : merged(word->str())) ids.push_back(ids_.at(part));
    }
    return ids;
  }

  const std::string& decode(int id) const { return texts_.at(id); }

 private:
  std::vector<std::string> merged(const std::string& word) const {
    std::vector<std::string> parts;
    for (const char byte : word) parts.emplace_back(1, byte);
    while (true) {
      std::pair best{ranks_.size(), parts.size()};
      for (std::size_t i = 0; i + 1 < parts.size(); ++i) {
        const auto found = ranks_.find({parts[i], parts[i + 1]});
        if (found != ranks_.end()) best = std::min(best, {found->second, i});
      }
      if (best.second == parts.size()) return parts;
      parts[best.second] += parts[best.second + 1];
      parts.erase(parts.begin() + static_cast<std::ptrdiff_t>(best.second) + 1);
    }
  }

  std::unordered_map<std::string, int> ids_;
  std::unordered_map<int, std::string> texts_;
  std::map<std::pair<std::string, std::string>, std::size_t> ranks_;
};
