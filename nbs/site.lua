-- Mark the site's tables and code, for site.css and the highlighter.
local text = pandoc.utils.stringify

-- A table of sentences is too wide for a phone. There its rows are stacked, so each cell needs its column's name.
function Table(table)
  local head, longest = table.head.rows[1], 0
  if not head or #head.cells < #table.colspecs or table.classes:includes("dataframe") then return end
  for _, body in ipairs(table.bodies) do
    for _, row in ipairs(body.body) do
      for at, cell in ipairs(row.cells) do
        longest = math.max(longest, #text(cell.contents))
        cell.attr.attributes["data-column"] = text(head.cells[at].contents)
      end
    end
  end
  if longest > 36 then table.classes:insert("sentences") end
  return table
end

-- A flag must not break after its dashes.
function Code(code)
  if #code.text <= 24 and code.text:find("-", 1, true) then code.classes:insert("whole") end
  return code
end

-- Not every cell of a guide is Python.
function CodeBlock(block)
  local language = block.text:match("^!") and "bash" or block.text:match("^%%%%writefile %S+%.(%w+)")
  if language and block.classes[1] == "python" then block.classes[1] = language end
  return block
end
